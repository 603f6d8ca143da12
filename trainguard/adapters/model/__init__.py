"""Read a model: its tables, its loss conventions and its generate() calls."""
