"""Reduce token rows to a few numbers each, a chunk at a time."""
