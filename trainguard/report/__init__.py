"""Findings as plain text, color, JSON and HTML. Whatever came from the user stays text in each."""
