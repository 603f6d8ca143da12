"""Import the modules that hold a team's own checks, which registers them."""

import importlib
import sys
from pathlib import Path

from trainguard.core.settings.options import Options


def import_checks(options: Options) -> None:
    """Each entry is a module's name or a path to a .py file. Both are looked for beside the settings file first."""
    folder = Path(options.settings_file).parent
    for entry in options.checks:
        try:
            if entry.endswith(".py"):
                _import_file(folder / entry)
            else:
                _import(entry, folder)
        except (Exception, SystemExit) as error:
            raise ValueError(f"the checks in {entry!r} cannot be loaded: {type(error).__name__}: {error}") from error
    if options.checks and not _has_own_checks():
        raise ValueError(f"there is no check in {', '.join(options.checks)}; put @check(...) on each function")


def not_yet_imported(options: Options) -> list[str]:
    """The entries whose code `import_checks` would run."""
    names = {entry: Path(entry).stem if entry.endswith(".py") else entry for entry in options.checks}
    return [entry for entry, name in names.items() if name not in sys.modules]


def _has_own_checks() -> bool:
    from trainguard.core.registry import all_checks  # not at the top, since it loads NumPy

    return not all(check.is_built_in for check in all_checks().values())


def _import_file(path: Path) -> None:
    if not path.is_file():
        raise FileNotFoundError(f"{path}: no such file")
    _import(path.stem, path.parent)


def _import(name: str, folder: Path) -> None:
    if name not in sys.modules:
        sys.path.insert(0, str(folder))
        importlib.invalidate_caches()
        try:
            importlib.import_module(name)
        finally:
            sys.path.remove(str(folder))
    # Otherwise the team's checks would be left out in silence.
    meant, found = folder / f"{name}.py", getattr(sys.modules[name], "__file__", None)
    if meant.is_file() and not (found and meant.samefile(found)):
        raise ImportError(f"another module is named {name} ({found}); rename {meant}")
