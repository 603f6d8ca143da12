"""Resuming: a run that does not continue its checkpoint's run."""
