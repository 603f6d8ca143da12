"""Learning: what a run has learned against its baseline, and whether it loses that again."""
