"""Generation: the inputs and the steps of generate()."""
