"""Read a trainer: its settings, its parameters and its steps."""
