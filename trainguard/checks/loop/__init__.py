"""Your own loop: the calls that a Trainer makes by itself, and that a loop under `guard_loop` can leave out."""
