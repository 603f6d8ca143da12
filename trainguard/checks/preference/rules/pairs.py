"""The pairs of DPO, reward models, ORPO, CPO and SimPO."""

from __future__ import annotations

import numpy as np

from trainguard.checks.preference.facts import ObjectiveFacts
from trainguard.core.answers import rows_answering
from trainguard.core.crashes import Crash
from trainguard.core.excerpts import row_excerpt
from trainguard.core.facts.base import Array, Task
from trainguard.core.facts.preference import PairFacts
from trainguard.core.facts.rows import RowFacts
from trainguard.core.limits import with_higher_limit
from trainguard.core.needs import TOKENIZER, Need
from trainguard.core.registry import NotApplicable, Problem, check
from trainguard.core.wording import counted, listed, of_all, severity_in, warning_by_share
from trainguard.findings import Edit, Severity

_CELLS_READ = 64
_FLAT = ["no-learning-signal", "prompts-truncated", "stop-token-truncated", "no-stop-token"]
_PAIR_TOKENIZER = Need(TOKENIZER.what, lambda pairs: TOKENIZER.why_not(pairs.chosen))


def _identical(pairs: PairFacts) -> Array:
    return np.flatnonzero(pairs.chosen.detail.row_hash == pairs.rejected.detail.row_hash)


def _severity(pairs: PairFacts, found: Array) -> Severity:
    return severity_in(pairs.origin, len(found), len(pairs.chosen))


@check("pairs-identical", Severity.ERROR, explains=["no-learning-signal", "pair-side-empty"])
def pairs_identical(pairs: PairFacts) -> Problem | None:
    """Chosen equals rejected, so there is no preference to learn.

    DPO's loss then stays at 0.693. An error for every pair; a warning from 10% and at least 4; info below that, since
    public sets have a few. A stream is judged as for `no-supervised-tokens`.
    """
    if not len(found := _identical(pairs)):
        return None
    fix = 'leave out the ties with dataset.filter(lambda row: row["chosen"] != row["rejected"])'
    if len(found) == len(pairs.chosen):
        fix = f"read chosen and rejected from different fields, and then {fix}"
    return Problem(
        f"chosen and rejected are identical in {of_all(len(found), len(pairs.chosen), 'pair')}",
        "both sides were read from the same field, or the same answer was sampled twice",
        fix,
        rows=pairs.chosen.numbers[found],
        excerpts=[row_excerpt(pairs.chosen, found[0])],
        severity=_severity(pairs, found),
    )


@check("pairs-identical-after-truncation", Severity.ERROR, explains=["pairs-identical", *_FLAT])
def pairs_identical_after_truncation(pairs: PairFacts) -> Problem | None:
    """Truncation cuts both sides of a pair off before they differ.

    Where the full text is gone, equal sides that end at the longest length with no stop token count as cut. Severity
    is as for `pairs-identical`.
    """
    chosen, same = pairs.chosen, _identical(pairs)
    if not len(same):
        return None
    limit = int(chosen.counts.length[same].max())
    differs = pairs.read_differs_in_full(same)
    if differs is None:
        longest = max(chosen.counts.length.max(), pairs.rejected.counts.length.max())
        ends = chosen.fetch(int(same[0])).without_padding().ids.values[-2:].tolist()
        differs = (chosen.counts.length[same] == longest) & (not chosen.stop_ids.intersection(ends))
    if not len(found := same[differs]) or 2 * len(found) < len(same):
        return None
    problem = Problem(
        f"truncation makes chosen and rejected identical in {of_all(len(found), len(chosen), 'pair')}",
        f"the sides share their first {limit:,} tokens, and {chosen.truncation.setting} cuts them off there",
        rows=chosen.numbers[found],
        excerpts=[row_excerpt(chosen, found[0])],
        severity=_severity(pairs, same),
    )
    cut_at = limit if (chosen.counts.length[found] == limit).all() else None
    return with_higher_limit(problem, chosen, chosen.read_full_lengths(found), cut_at, "both sides whole")


@check("pair-side-empty", Severity.WARNING, explains=["no-stop-token"], needs=[_PAIR_TOKENIZER])
def pair_side_empty(pairs: PairFacts) -> Problem | None:
    """One side of the pairs is empty, so the model learns to prefer, or avoid, saying nothing.

    A warning from 10% of the pairs and at least 4; info below that.
    """
    for name, side in (("chosen", pairs.chosen), ("rejected", pairs.rejected)):
        judged = np.arange(len(side))
        if side.has_labels or side.detail.answers.any():
            found = rows_answering(side, ("",))
        else:
            # A reward model's plain text does not show where the answer starts, so some raw cells are read.
            judged = judged[:: -(-len(side) // _CELLS_READ)]
            found = np.array([index for index in judged if _is_blank(side, int(index), name)], int)
        if len(found):
            sampled = " sampled" if len(judged) < len(side) else ""
            is_loud = warning_by_share(len(found), len(judged)).weight and _severity(pairs, judged).weight
            return Problem(
                f"the {name} answer is empty in {of_all(len(found), len(judged), 'pair')}{sampled}",
                f"the step that extracts {name} gave no text",
                f"read {name} from the field that holds the answer, and filter out the pairs that have none",
                rows=side.numbers[found],
                excerpts=[row_excerpt(side, found[0])],
                severity=None if is_loud else Severity.INFO,
            )
    return None


def _is_blank(side: RowFacts, index: int, column: str) -> bool:
    cells, tokenizer = side.read_cells(index), side.tokenizer
    eos = tokenizer.decode([tokenizer.eos_id]) if tokenizer and tokenizer.eos_id is not None else ""
    text, prompt = cells.get(column), cells.get("prompt")
    return isinstance(text, str) and not text.removesuffix(eos).removeprefix(str(prompt or "")).strip()


@check("reference-shares-weights", Severity.ERROR, explains=["no-learning-signal"])
def reference_shares_weights(facts: ObjectiveFacts) -> Problem | None:
    """The reference model holds the very tensors that are trained, so it moves with the policy.

    Sharing frozen weights is fine.
    """
    if not (shared := facts.shared_with_reference):
        return None
    cause, fix = "ref_model was built on the policy's own tensors", "load ref_model separately, or pass ref_model=None"
    if facts.has_adapter:
        cause = "get_peft_model put the adapter inside the same object that is given as ref_model"
        fix = "pass ref_model=None: the trainer then turns the adapter off for the reference"
    return Problem(
        "the reference model shares the policy's trainable weights, so the two never differ",
        cause,
        fix,
        evidence=f"{counted(len(shared), 'tensor')}: {listed(shared)}",
        edits=[Edit("ref_model", None)],
    )


@check(
    "beta-zero",
    Severity.ERROR,
    explains=["no-learning-signal", "non-finite-loss"],
    tasks=[Task.PAIRS, Task.KTO],
    crashes=[Crash(ZeroDivisionError, r"trl\..*_loss$")],
    assumes_library=True,
)
def beta_zero(facts: ObjectiveFacts) -> Problem | None:
    """`beta` is 0 or negative in a preference loss, which multiplies or divides the margin by it.

    In GRPO and RLOO, beta=0 only turns the KL term off, and is fine. Where a supervised term still trains, as in ORPO
    and CPO, the preference is lost all the same. A subclass with its own loss gets a warning.
    """
    if facts.beta is None:
        raise NotApplicable
    if facts.beta > 0 or facts.loss_types == ("sft",):
        return None
    edit = Edit("beta", 2.0 if "simpo" in facts.loss_types else 0.1)
    return Problem(
        f"beta={facts.beta:g} {'removes' if facts.beta == 0 else 'reverses'} the preference in the loss",
        f"{facts.trainer} scales the whole margin by beta; it is not a KL weight that 0 turns off",
        f"set {edit}",
        severity=Severity.WARNING if facts.own_loss else None,
        edits=[edit],
    )
