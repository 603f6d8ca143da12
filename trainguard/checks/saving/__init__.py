"""Saving: a save that will crash, and one that will not hold what was trained."""
