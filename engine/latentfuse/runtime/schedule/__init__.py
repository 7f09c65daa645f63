"""The kinds of request, and the scheduler that packs them into steps."""
