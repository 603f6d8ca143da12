"""Python imports this as it starts. It runs the sitecustomize that it hides, and then joins the launch."""

import importlib
import os
import sys


def _start() -> None:
    process = importlib.import_module("_trainguard_process")
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
    this = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)
        process.join_the_launch()


if __name__ == "sitecustomize":
    _start()
