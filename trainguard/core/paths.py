"""Find the files that paths, folders and globs name, and refuse input that cannot be read."""

import glob
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from trainguard.core.privacy import hidden, private, revealed

PathLike = str | os.PathLike[str]


class UnreadableInput(ValueError):
    """The input cannot be judged. The text names the file, the line where there is one, and the cause."""

    def __init__(self, text: str) -> None:
        super().__init__(revealed(text))
        self.public_text = hidden(text)


def expand(paths: PathLike | Iterable[PathLike], in_folder: Callable[[Path], list[Path]]) -> list[Path]:
    """Files for paths, folders and globs, in order."""
    found: list[Path] = []
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        name = os.path.expanduser(os.fspath(given))
        matches = [name] if os.path.exists(name) else sorted(glob.glob(name, recursive=True))
        if not matches:
            raise UnreadableInput(f"{name}: no such file")
        for match in map(Path, matches):
            inside = in_folder(match) if match.is_dir() else [match]
            if not inside:
                raise UnreadableInput(f"{match}: this folder holds no file of a known kind")
            found += inside
    if not found:
        raise UnreadableInput("no path was given")
    return found


class DamagedFile(UnreadableInput):
    """A file is missing, empty or cut. Any other `UnreadableInput` says nothing against a checkpoint."""

    def __init__(self, path: Path, reason: str) -> None:
        self.path, self.reason = path, reason
        super().__init__(f"{private(path)}: {reason}")
