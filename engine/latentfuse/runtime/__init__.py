"""Contexts, requests and the scheduler that packs them into steps."""
