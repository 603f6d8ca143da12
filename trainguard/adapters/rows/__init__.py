"""Turn a batch, or a chunk of a dataset, into a few numbers for each row."""
