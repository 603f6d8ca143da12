"""Token files: pre-tokenized data, and the plan that a trainer computes from it."""
