"""Optimizer and updates: weights that will not learn, and steps that are too few or too small."""
