"""Read datasets, collators and batches into the facts of their rows."""
