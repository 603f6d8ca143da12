"""The gradient: whether it is the one that the rows ask for, whoever's code computes it."""
