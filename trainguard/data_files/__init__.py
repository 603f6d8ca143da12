"""Read raw data files as people really save them."""
