"""`python -m trainguard`, for launchers that take a module."""

from trainguard.cli import main

main()
