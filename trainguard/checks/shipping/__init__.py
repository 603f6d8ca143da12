"""Shipped models: what `trainguard verify` finds between a saved or loaded model and the run that trained it."""
