"""Read a finished or dead run from its folder, with no trainer."""
