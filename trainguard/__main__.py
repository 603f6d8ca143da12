"""`python -m trainguard`, for launchers that take a module."""

import os
import sys
from contextlib import suppress

# Python has put the working folder first, where a downloaded file such as numpy.py would be imported.
with suppress(FileNotFoundError):  # the folder has been removed
    if sys.path[0] == os.getcwd():
        del sys.path[0]

from trainguard.cli import main

main()
