"""Which columns or batch keys make up a row's token sequences, for each objective and TRL version."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from trainguard.core.facts.base import IGNORE_INDEX, Task
from trainguard.core.facts.ragged import Ragged, Sequences

Getter = Callable[[str], Ragged | None]


@dataclass(frozen=True)
class SideColumns:
    """One sequence of a row. With a `prompt`, `ids` is only the answer, and all of it is trained."""

    ids: str
    labels: str | None = None
    prompt: str | None = None
    # In place of `labels`: 1 on the tokens that are trained.
    answer_mask: str | None = None

    @property
    def names(self) -> list[str]:
        return [name for name in (self.ids, self.labels, self.prompt, self.answer_mask) if name]

    def read(self, get: Getter) -> Sequences:
        ids, attended = _with_mask(get, self.ids)
        if self.answer_mask and (mask := get(self.answer_mask)) is not None:
            return Sequences(ids, ids.like(np.where(mask.values != 0, ids.values, IGNORE_INDEX)), attended)
        if self.prompt is None:
            return Sequences(ids, get(self.labels) if self.labels else None, attended)
        prompt, prompt_attended = _with_mask(get, self.prompt)
        prompt = prompt if prompt_attended is None else prompt.keep(prompt_attended.values)
        ids = ids if attended is None else ids.keep(attended.values)
        return Sequences(prompt.join(ids), prompt.like(np.full(len(prompt.values), IGNORE_INDEX, np.int32)).join(ids))


def _pair(ids: str, labels: str | None = None, prompt: str | None = None) -> tuple[SideColumns, ...]:
    return tuple(
        SideColumns(ids.format(side), labels and labels.format(side), prompt) for side in ("chosen", "rejected")
    )


_LAYOUTS: tuple[tuple[Task, tuple[SideColumns, ...]], ...] = (
    (Task.PAIRS, _pair("{}_input_ids", labels="{}_labels")),  # ORPO, CPO, DPO in TRL 0.8
    (Task.PAIRS, _pair("{}_ids", prompt="prompt_ids")),
    (Task.PAIRS, _pair("{}_input_ids", prompt="prompt_input_ids")),  # DPO in TRL 0.12 to 0.28
    (Task.REWARD, _pair("{}_ids")),
    (Task.REWARD, _pair("{}_input_ids")),  # TRL 0.24
    (Task.REWARD, _pair("input_ids_{}")),  # TRL 0.8
    (Task.KTO, (SideColumns("completion_input_ids", labels="completion_labels"),)),  # up to TRL 0.29
    (Task.KTO, (SideColumns("completion_input_ids", answer_mask="completion_mask"),)),  # the batches of TRL 1.7
    (Task.KTO, (SideColumns("completion_ids", prompt="prompt_ids"),)),
)


def preference_layout(keys: Collection[str]) -> tuple[Task, tuple[SideColumns, ...]] | None:
    for task, sides in _LAYOUTS:
        if all(name in keys for side in sides for name in side.names) and (task is not Task.KTO or "label" in keys):
            return task, sides
    return None


def text_column_layout(keys: Collection[str]) -> tuple[SideColumns, ...]:
    """One sequence for each text column, as an embedding model's collator names them."""
    return tuple(SideColumns(name) for name in keys if name.endswith("_input_ids"))


def mask_name(ids: str) -> str:
    return ids.replace("input_ids", "attention_mask") if "input_ids" in ids else f"{ids}_mask"


def target_name(keys: Collection[str], task: Task) -> str | None:
    """The key that holds one target a row. Stock collators rename "label" and "label_ids" to "labels"."""
    names = {Task.CLASSES: ("label", "label_ids", "labels"), Task.KTO: ("label", "kto_tags")}.get(task, ())
    return next((name for name in names if name in keys), None)


def _with_mask(get: Getter, name: str) -> tuple[Ragged, Ragged | None]:
    ids, mask = get(name), get(mask_name(name))
    if ids is None:
        raise KeyError(name)
    return ids, ids.like(mask.values != 0) if mask is not None and mask.same_shape(ids) else None
