"""What checks are written with: the registry, shared wording, and excerpts of rows."""
