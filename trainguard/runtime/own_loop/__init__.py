"""`guard_loop`: the events of a training loop that the user has written, taken from torch."""
