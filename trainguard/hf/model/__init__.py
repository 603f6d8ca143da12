"""Read a model's structure, with no forward pass."""
