"""Read, sample, compare and write a model's weights, in memory and on disk."""
