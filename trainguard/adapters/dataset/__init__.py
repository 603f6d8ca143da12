"""Read a whole dataset before step 1, as its collator will leave it."""
