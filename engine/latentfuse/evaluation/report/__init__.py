"""Summaries of stored runs, as tables and as a page."""
