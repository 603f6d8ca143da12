"""Choose the data files of a folder, with the splits that `load_dataset` finds there."""

from __future__ import annotations

import glob
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from datasets.data_files import FILES_TO_IGNORE, get_data_patterns, resolve_pattern

from trainguard.core.paths import UnreadableInput

DATA_SUFFIX = re.compile(r"\.(jsonl?|ndjson|csv|tsv|txt|parquet|arrow)(\.(gz|zst|zstd|bz2|xz|lz4))?$", re.IGNORECASE)
_Split = TypeVar("_Split")


def kind_of(path: Path) -> str:
    """The suffix that names a file's format, such as "csv" for rows.csv.gz, or else ""."""
    found = DATA_SUFFIX.search(path.name)
    return found[1].lower() if found else ""


def chosen_split(splits: Mapping[str, _Split], name: str | None) -> _Split:
    wanted = name or ("train" if "train" in splits else next(iter(splits), ""))
    if wanted not in splits:
        raise UnreadableInput(f"there is no split {wanted!r}; the splits are {', '.join(splits)}")
    return splits[wanted]


def files_in(folder: Path, split: str | None, quirks: dict[str, str]) -> list[Path]:
    """The files of one split, or the folder itself if it is a saved dataset."""
    if (folder / "state.json").exists() or (folder / "dataset_dict.json").exists():
        return [folder]
    splits = _splits(folder)
    in_splits = {path for paths in splits.values() for path in paths}
    strays = {path for path in folder.glob("[!.]*") if _is_data(path)} - in_splits
    if split and splits:
        return _without_notes(chosen_split(splits, split))
    files = _without_notes(splits.get("train", in_splits) | strays)
    if left_out := [path.name for path in files if path in strays]:
        quirks[f"the folder's splits leave out {', '.join(left_out[:3])}"] = "name the files in data_files"
    return files


def _splits(folder: Path) -> dict[str, set[Path]]:
    root = folder.resolve()
    base = glob.escape(str(root))
    splits: dict[str, set[Path]] = {}
    # datasets raises this for an empty folder, and for each pattern that matches nothing.
    with suppress(FileNotFoundError):
        for name, patterns in get_data_patterns(base).items():
            for pattern in patterns:
                with suppress(FileNotFoundError):
                    paths = (folder / Path(found).relative_to(root) for found in resolve_pattern(pattern, base))
                    splits.setdefault(str(name), set()).update(filter(_is_data, paths))
    return {name: paths for name, paths in splits.items() if paths}


def _is_data(path: Path) -> bool:
    return bool(kind_of(path)) and path.name not in (*FILES_TO_IGNORE, "state.json")


def _without_notes(paths: Iterable[Path]) -> list[Path]:
    """Beside files of another kind, a .txt file is a license or a note."""
    ordered = sorted(paths)
    return [path for path in ordered if kind_of(path) != "txt"] or ordered
