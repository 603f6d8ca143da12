"""Masks and labels: what the rows ask the model to predict."""
