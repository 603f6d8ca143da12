"""Find the subjects in `trainguard.checks`, none of which shared code may name."""

import importlib
import importlib.util
import pkgutil
from functools import cache


@cache
def import_from_each_subject(part: str) -> None:
    """Import the "rules" or the "watch" of each subject that has them."""
    for subject in _modules_in("trainguard.checks"):
        if importlib.util.find_spec(f"{subject}.{part}"):
            import_all(f"{subject}.{part}")


def import_all(name: str) -> None:
    """Import a module, or a package with all of its modules."""
    for module in _modules_in(name):
        importlib.import_module(module)


def _modules_in(package: str) -> list[str]:
    folders = getattr(importlib.import_module(package), "__path__", [])
    return [f"{package}.{module.name}" for module in pkgutil.iter_modules(folders)]
