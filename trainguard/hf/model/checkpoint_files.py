"""Find the checkpoint that a model names, in a folder or in the Hub's cache, and read its vocabulary."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

from trainguard.core.paths import DamagedFile
from trainguard.core.privacy import private


def checkpoint_folder(model: Any) -> Path | None:
    """The folder that the model's `name_or_path` stands for. Nothing is downloaded."""
    return folder_named(str(model.name_or_path), getattr(model.config, "_commit_hash", None))


def folder_named(name: str, revision: str | None = None) -> Path | None:
    """A folder, or the cached copy of a model on the Hub."""
    if not name:
        return None
    if Path(name).is_dir():
        return Path(name)
    # The name of a folder that is gone is no valid name on the Hub.
    with suppress(ValueError):
        config = try_to_load_from_cache(name, "config.json", revision=revision)
        if isinstance(config, str):
            return Path(config).parent
    return None


def saved_vocabulary(folder: Path) -> dict[int, str]:
    """The token of each id, without added tokens. Empty if the folder has no tokenizer in a format that is read."""
    if (path := folder / "tokenizer.json").is_file():
        text = path.read_text(encoding="utf-8")
        # The merges that follow the vocabulary take several times as long to parse.
        start = re.search(r'"vocab"\s*:\s*(?=[\[{])', text)
        vocabulary = json.JSONDecoder().raw_decode(text, start.end())[0] if start else {}
    elif (path := folder / "vocab.json").is_file():
        vocabulary = json.loads(path.read_bytes())
    elif (path := folder / "vocab.txt").is_file():
        return dict(enumerate(path.read_text(encoding="utf-8").removesuffix("\n").split("\n")))
    else:
        return {}
    if isinstance(vocabulary, list):  # a Unigram model's tokens and scores
        return {number: token for number, (token, _) in enumerate(vocabulary)}
    return {number: token for token, number in vocabulary.items() if isinstance(number, int)}


def read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise DamagedFile(path, "no such file")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, OSError, RecursionError) as error:
        raise DamagedFile(path, f"the file is cut or damaged ({private(error)})") from error
    if not isinstance(content, dict):
        raise DamagedFile(path, "it holds no JSON object")
    return content
