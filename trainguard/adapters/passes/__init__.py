"""Read a forward and backward pass that the trainer makes anyway, through hooks that change nothing."""
