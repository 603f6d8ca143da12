"""Read a trainer's settings and state."""
