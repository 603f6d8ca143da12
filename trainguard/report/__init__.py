"""Findings as plain text, colour, JSON and HTML. Whatever came from the user stays text in each."""
