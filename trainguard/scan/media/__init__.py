"""Reduce a batch's images, sound and their targets to a few numbers for each row."""
