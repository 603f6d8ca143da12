"""Model and tokenizer: weights that were not loaded, and ids or lengths that the model cannot take."""
