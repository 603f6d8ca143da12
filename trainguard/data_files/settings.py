"""The settings that say how raw rows become tokens."""

import copy
import operator
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainguard.core.facts.base import Task
from trainguard.core.facts.rows import Truncation
from trainguard.data_files.csv_rows import plain_name
from trainguard.data_files.layouts import KNOWN_COLUMNS, TASKS
from trainguard.data_files.records import Records
from trainguard.hf.model.pretrained import load_model_facts, load_tokenizer
from trainguard.hf.tokenizer.vocabulary import encode, read_tokenizer
from trainguard.scan.rows.setup import Setup


@dataclass(eq=False)
class DataSettings:
    """The arguments of `audit_data`, checked, with the tokenizer and the config loaded."""

    tokenizer: Any
    task: str | None = None
    max_length: int | None = None
    model: Any = None
    columns: Mapping[str, str] | None = None
    response_marker: str | None = None
    instruction_marker: str | None = None
    assistant_only_loss: bool = False
    completion_only_loss: bool | None = None
    chat_template: str | None = None
    split: str | None = None
    encoding: str | None = None
    trust_remote_code: bool = False
    show_progress: bool = True

    def __post_init__(self) -> None:
        if self.task is not None and self.task not in TASKS:
            raise ValueError(f"task is one of {', '.join(TASKS)}, not {self.task!r}")
        if self.max_length is not None and operator.index(self.max_length) < 1:
            raise ValueError(f"max_length must be 1 or more, not {self.max_length}")
        if unknown := set(self.columns or ()) - KNOWN_COLUMNS:
            raise ValueError(f"a column can be mapped to {', '.join(sorted(KNOWN_COLUMNS))}; not to {min(unknown)!r}")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise ValueError(f'there is no text encoding {self.encoding!r}; Windows-1252 is "cp1252"') from None
        live = load_tokenizer(self.tokenizer, trust_remote_code=self.trust_remote_code)
        if self.chat_template is not None:
            live = copy.copy(live)
            live.chat_template = self.chat_template
        self.live_tokenizer = live
        vocabulary = read_tokenizer(live)
        named = self.tokenizer if self.model is None and isinstance(self.tokenizer, str | os.PathLike) else self.model
        model = load_model_facts(named, vocabulary, trust_remote_code=self.trust_remote_code)
        self.setup = Setup(Task.CAUSAL, model, vocabulary, live, Truncation(self.max_length))

    @property
    def is_encoder(self) -> bool:
        """Whether the model is an encoder, as BERT is. With no config, a [CLS] token before each text shows that."""
        model = self.setup.model
        if model.input_size is not None:
            return model.task in (Task.CLASSES, Task.MASKED) or bool(model.sees_ahead)
        first = encode(self.live_tokenizer, ["a"], add_special_tokens=True)[0][:1]
        return first == [getattr(self.live_tokenizer, "cls_token_id", None)]

    def records(self, *, keeps_going: bool = False) -> Records:
        known = KNOWN_COLUMNS | set(map(plain_name, (self.columns or {}).values()))
        return Records(known, self.trust_remote_code, self.split, keeps_going, self.encoding)
