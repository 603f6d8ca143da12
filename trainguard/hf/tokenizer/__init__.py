"""Read a tokenizer and its chat template."""
