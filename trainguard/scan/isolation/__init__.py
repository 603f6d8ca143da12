"""Run the user's dataset and collator early, without changing the run."""
