"""The facts that the scan or the runtime gives, and that several subjects read. NumPy only."""
