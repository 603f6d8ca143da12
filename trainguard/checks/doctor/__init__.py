"""Finished runs: what `trainguard doctor` reads from a run's log and its checkpoints."""
