"""What a check needs in order to look. One whose need is not met is listed as skipped, and never as passed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trainguard.core.facts.base import Scope
from trainguard.core.wording import counted
from trainguard.findings import TOO_FEW_ROWS

NO_RAW_ROWS = (
    "the raw rows are not in the dataset; where TRL removes them, a guarded trainer and `trainguard run` still see them"
)


@dataclass(frozen=True)
class Need:
    """`what` names the need, as in "a tokenizer". `why_not` takes facts, and says why they do not meet it, or ""."""

    what: str
    why_not: Callable[[Any], str]


def need(what: str, is_met: Callable[[Any], object], otherwise: str) -> Need:
    """A need with one fixed reason."""
    return Need(what, lambda facts: "" if is_met(facts) else otherwise)


def rows_at_least(least: int, *, in_a_sample: int, count: Callable[[Any], int] = len) -> Need:
    """Fewer rows can fit a pattern by chance, and a sample needs more than a whole dataset does."""

    def why_not(facts: Any) -> str:
        wanted = in_a_sample if facts.origin.scope is Scope.SAMPLE else least
        return "" if count(facts) >= wanted else TOO_FEW_ROWS

    rows = counted(least, "row")
    return Need(rows if least == in_a_sample else f"{rows}, or a sample of {in_a_sample}", why_not)


LABELS = need("labels", lambda rows: rows.has_labels, "the rows have no labels, or theirs are not known yet")
TOKENIZER = need("a tokenizer", lambda rows: rows.tokenizer is not None, "no tokenizer was given")
MODELS_OWN_LOSS = Need("the model's own loss", lambda facts: facts.model.unknown_loss)
INPUT_EMBEDDINGS = need(
    "the size of the input embeddings",
    lambda facts: facts.model.input_size is not None,
    "the model's token embedding table was not found",
)
STOP_TOKEN = need("an EOS token", lambda rows: rows.stop_ids, "neither the model nor the tokenizer names an EOS token")
# One live batch is too noisy for a share of its targets. The scan or the sample of the same rows judges that.
MORE_THAN_A_LIVE_BATCH = need(
    "the scan or a sample",
    lambda rows: rows.origin.scope not in (Scope.SCANNED_BATCH, Scope.UNSCANNED_BATCH),
    "only single batches were seen",
)
