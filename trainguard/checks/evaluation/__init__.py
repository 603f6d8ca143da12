"""Evaluation: rows that are not scored, predictions that do not match them, and metrics that fail."""
