"""A package for each subject, with its facts, how they are read, its watchers and its rules."""
