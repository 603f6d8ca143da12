"""Run the checks, and keep one account of a run from the constructor to the end."""
