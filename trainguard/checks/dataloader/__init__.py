"""Collators and loaders: rows and columns that are lost, repeated or spoiled on their way to the model."""
