"""Replies under a JSON Schema, a regex, a choice or a grammar. llguidance is imported on first use."""
