"""The sets of columns that data files come in."""

from collections.abc import Collection
from dataclasses import dataclass

from trainguard.core.facts.base import Task

TASKS = {
    "sft": Task.CAUSAL,
    "kto": Task.KTO,
    "dpo": Task.PAIRS,
    "reward": Task.REWARD,
    "grpo": Task.ONLINE,
    "classification": Task.CLASSES,
}
_FOR_PAIRS = ("dpo", "reward", "kto")


@dataclass(frozen=True)
class Layout:
    """A set of columns that means something, and the tasks that it can serve."""

    name: str
    columns: tuple[str, ...]
    tasks: tuple[str, ...]
    # True where TRL's trainers have no reader for these columns.
    is_foreign: bool = False


# The first that fits is taken, and its first task is the default.
LAYOUTS = (
    Layout("pre-tokenized rows", ("input_ids",), ("sft",)),
    Layout("preference pairs", ("prompt", "chosen", "rejected"), _FOR_PAIRS),
    Layout("ShareGPT preference pairs", ("conversations", "chosen", "rejected"), _FOR_PAIRS, is_foreign=True),
    Layout("Alpaca preference pairs", ("instruction", "chosen", "rejected"), _FOR_PAIRS, is_foreign=True),
    Layout("preference pairs with no prompt column", ("chosen", "rejected"), _FOR_PAIRS),
    Layout("KTO labels", ("prompt", "completion", "label"), ("kto",)),
    Layout("KTO labels on messages", ("messages", "label"), ("kto",), is_foreign=True),
    Layout("KTO labels on ShareGPT", ("conversations", "label"), ("kto",), is_foreign=True),
    Layout("KTO labels on Alpaca", ("instruction", "output", "label"), ("kto",), is_foreign=True),
    Layout("prompts and completions", ("prompt", "completion"), ("sft",)),
    Layout("messages", ("messages",), ("sft",)),
    Layout("ShareGPT", ("conversations",), ("sft",)),
    Layout("Alpaca", ("instruction", "output"), ("sft",), is_foreign=True),
    Layout("labeled pairs of texts", ("text", "text_pair", "label"), ("classification",)),
    Layout("labeled pairs of texts", ("sentence1", "sentence2", "label"), ("classification",)),
    Layout("labeled pairs of texts", ("premise", "hypothesis", "label"), ("classification",)),
    Layout("labeled texts", ("text", "label"), ("classification",)),
    Layout("labeled texts", ("sentence", "label"), ("classification",)),
    Layout("text", ("text",), ("sft",)),
    Layout("prompts", ("prompt",), ("grpo",)),
)
TOKEN_COLUMNS = ("input_ids", "labels", "attention_mask", "completion_mask", "assistant_masks")
KNOWN_COLUMNS = frozenset(
    {name for layout in LAYOUTS for name in layout.columns}
    | {*TOKEN_COLUMNS, "input", "system", "history", "tools", "chat_template_kwargs"}
)


def find_layout(names: Collection[str], task: str | None) -> Layout | None:
    for layout in LAYOUTS:
        # A lone prompt column is more often half of a misnamed pair than a GRPO dataset.
        serves = task in layout.tasks if task else layout.tasks != ("grpo",) or len(names) == 1
        if serves and all(name in names for name in layout.columns):
            return layout
    return None


def columns_to_suggest(task: str | None) -> tuple[tuple[str, ...], ...]:
    """For a file in no known layout: the usual sets of columns, without their rarer variants."""
    fitting = (layout for layout in LAYOUTS if (task in layout.tasks if task else layout.tasks != ("grpo",)))
    rare = {"instruction", "conversations", "text_pair", "sentence", "sentence1", "premise"}
    usual = {("instruction", "output"), ("conversations",), ("conversations", "label")}
    return tuple(layout.columns for layout in fitting if rare.isdisjoint(layout.columns) or layout.columns in usual)
