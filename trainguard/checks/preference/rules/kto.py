"""KTO's labels, and the weights that balance them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from trainguard.core import crashes
from trainguard.core.crashes import Crash
from trainguard.core.excerpts import row_excerpt, text_excerpt
from trainguard.core.facts.base import Array, Scope, Task
from trainguard.core.facts.batches import TargetFacts
from trainguard.core.facts.preference import KTO_RATIO, KtoClassFacts
from trainguard.core.limits import IN_THE_CONFIG, with_higher_limit
from trainguard.core.needs import TOO_FEW_ROWS, need, rows_at_least
from trainguard.core.registry import NotApplicable, Problem, check
from trainguard.core.wording import listed, of_all, warning_by_share
from trainguard.findings import Edit, Severity

_CLASS_CHECKS = ["kto-one-class", "kto-imbalance", "kto-contradictory-labels"]
_IN_KTO = r"(trl\..*kto|.*Unsloth.*KTO)"
_CERTAIN_SAMPLE = 256
_ENOUGH_AT_THE_END = 16
_TOLERANCE = 1.5
_OPPOSITES = (
    ("true", "false"),
    ("yes", "no"),
    ("1", "0"),
    ("desirable", "undesirable"),
    ("chosen", "rejected"),
    ("positive", "negative"),
    ("good", "bad"),
)
_CAST = 'cast_column("label", datasets.Value("bool"))'


def _has_seen_enough(classes: KtoClassFacts) -> bool:
    least = _ENOUGH_AT_THE_END if classes.is_final else _CERTAIN_SAMPLE
    return classes.origin.scope is not Scope.SAMPLE or classes.total >= least or 0 < classes.desirable < classes.total


def _may_drop_rows(classes: KtoClassFacts) -> bool:
    """A limit that shortens the prompt always leaves room for the answer."""
    return bool(classes.max_length) and not (classes.rows is not None and classes.rows.truncation.cuts_prompts)


_ENOUGH_TO_SEE_BOTH = need(f"every row, or a sample of {_CERTAIN_SAMPLE}", _has_seen_enough, TOO_FEW_ROWS)
_ENOUGH_FOR_A_RATIO = rows_at_least(2, in_a_sample=_CERTAIN_SAMPLE, count=lambda classes: classes.total)


@check(
    "kto-labels-not-boolean",
    Severity.ERROR,
    explains=[*_CLASS_CHECKS, "null-cells"],
    tasks=[Task.KTO],
    batches=True,
    eval_sets=True,
    crashes=[
        Crash(ValueError, _IN_KTO, "dimensions 'str'"),
        Crash(TypeError, _IN_KTO, "unsupported operand|NoneType"),
        *crashes.NO_GRADIENT,
    ],
    assumes_library=True,
)
def kto_labels_not_boolean(targets: TargetFacts) -> Problem | None:
    """A KTO label is not a boolean, 0 or 1.

    TRL casts labels to bool, so -1 and 0.1 are trained as desirable. Strings and None crash it. TRL 0.8 and 0.24
    skip every label that is not a real boolean, so there 0 and 1 are an error too.
    """
    values = targets.values
    if targets.kind == "text":
        bad, what = np.ones(len(values), bool), "a string"
        fix = _words_to_booleans(values)
    else:
        bad = targets.missing | ((values != 0) & (values != 1))
        if not bad.any():
            return _numbers_for_booleans(targets) if targets.needs_bool and targets.kind != "bool" else None
        odd = np.unique(values[bad & ~targets.missing])
        what = f"{odd[0]:g}" if len(odd) == 1 else "a score" if len(odd) else "None"
        threshold = 0 if values.min() < 0 else round(float(values.min() + values.max()) / 2, 3)
        known = 'dataset.filter(lambda row: row["label"] is not None)' if targets.missing.any() else "dataset"
        # map() keeps the column's old type, and so needs the cast.
        convert = f'{known}.map(lambda row: {{"label": row["label"] > {threshold}}}).{_CAST}'
        fix = f"convert them to bool, as in {convert}" if len(odd) else f"label these rows, or drop them with {known}"
    found = np.flatnonzero(bad)
    shown = [text_excerpt("values", listed(map(repr, np.unique(values[found[:1000]]).tolist()), 6))]
    return Problem(
        f"the label is {what} in {of_all(len(found), len(values))}",
        "KTO needs True or False; TRL trains every number but 0 as desirable, and crashes on text and None",
        fix,
        rows=targets.numbers[found],
        excerpts=shown if what in ("a string", "a score") else (),
    )


def _words_to_booleans(values: Array) -> str:
    """The code looks each word up, so that an unexpected one raises and is not taken for False."""
    words = {word.strip().lower() for word in np.unique(values).tolist()}
    known = next((pair for pair in _OPPOSITES if words <= set(pair)), None)
    good, bad = known or ("good", "bad")
    code = f'dataset.map(lambda row: {{"label": {{"{good}": True, "{bad}": False}}[row["label"].strip().lower()]}})'
    return f"convert them to bool with {code}" if known else f"give each of your words its bool, as in {code}"


def _numbers_for_booleans(targets: TargetFacts) -> Problem:
    return Problem(
        "the labels are 0 and 1, and this version of TRL needs booleans",
        "its KTOTrainer tests `label is True` and `label is False`, so no row reaches the loss",
        f"convert them with dataset.{_CAST}",
    )


@check(
    "kto-one-class",
    Severity.ERROR,
    explains=["kto-imbalance", "kto-zero-weight"],
    crashes=[Crash(ZeroDivisionError, _IN_KTO)],
    needs=[_ENOUGH_TO_SEE_BOTH],
)
def kto_one_class(classes: KtoClassFacts) -> Problem | None:
    """Every KTO row has the same label.

    Old TRL divides by zero; new TRL trains, with nothing to compare. One class can be trained on purpose: ignore this
    code to allow it. A stream gives a warning after 256 rows, or at the end of a run that saw at least 16.
    """
    if classes.desirable and classes.undesirable:
        return None
    present, absent = ("desirable", "undesirable") if classes.desirable else ("undesirable", "desirable")
    value = not classes.desirable
    cause = f"the code that writes the labels never gives {value}"
    fix = f"add rows with label={value}, shuffle, and count both labels before training"
    if classes.given and min(classes.given):
        had = classes.given[0] if absent == "desirable" else classes.given[1]
        cause = f"the data had {had:,}, and max_length={classes.max_length} dropped them all"
        fix = f"raise max_length above the length of their prompts; {IN_THE_CONFIG}"
    elif classes.given is None and _may_drop_rows(classes) and classes.origin.scope is Scope.WHOLE:
        cause += f", or max_length={classes.max_length} dropped the rows that have it"
        fix += f". If the data has such rows, raise max_length above their length; {IN_THE_CONFIG}"
    return Problem(
        f"KTO has no {absent} rows",
        cause,
        fix,
        evidence=f"all {classes.total:,} rows are {present} (label={not value})",
        severity=Severity.WARNING if classes.origin.scope is Scope.SAMPLE else None,
    )


@check("kto-zero-weight", Severity.WARNING, explains=["kto-imbalance"], crashes=[Crash(ZeroDivisionError, _IN_KTO)])
def kto_zero_weight(classes: KtoClassFacts) -> Problem | None:
    """A KTO weight is 0 or negative, which takes its class out of the loss or reverses it.

    A warning for one weight, and an error for both.
    """
    by_weight = {
        "desirable_weight": (
            classes.desirable_weight,
            classes.desirable,
            classes.undesirable * classes.undesirable_weight,
        ),
        "undesirable_weight": (
            classes.undesirable_weight,
            classes.undesirable,
            classes.desirable * classes.desirable_weight,
        ),
    }
    off = [name for name, (weight, _, _) in by_weight.items() if weight <= 0]
    if not off:
        return None
    _, count, other = by_weight[off[0]]
    values = dict.fromkeys(off, 1.0)
    if count and other > 0:
        values[off[0]] = float(f"{other / count:.3g}")
    return Problem(
        " and ".join(f"{name}={by_weight[name][0]:g}" for name in off) + " leaves rows out of the loss",
        "each row's loss is multiplied by its class's weight",
        "set " + " and ".join(f"{name}={value:.3g}" for name, value in values.items()),
        severity=Severity.ERROR if len(off) > 1 else None,
        edits=[Edit(name, value) for name, value in values.items()],
    )


@check("kto-imbalance", Severity.WARNING, needs=[_ENOUGH_FOR_A_RATIO])
def kto_imbalance(classes: KtoClassFacts) -> Problem | None:
    """The KTO weights do not balance the classes.

    The KTO paper recommends 1 <= (desirable_weight x desirable rows) / (undesirable_weight x undesirable rows) <= 4/3.
    A later version allows 3/2, so it is a warning only a factor of 1.5 outside that range, and info nearer to it.
    """
    if not classes.has_two_sides or classes.bounds.balanced:
        return None
    edit = classes.remedy
    low, high = classes.bounds.desirable if edit.setting == "desirable_weight" else classes.bounds.undesirable
    far = not KTO_RATIO[0] / _TOLERANCE <= classes.ratio <= KTO_RATIO[1] * _TOLERANCE
    return Problem(
        f"the classes are imbalanced: their weighted ratio is {classes.ratio:.2f}, where KTO wants 1 to 1.33",
        "the heavier class dominates the loss",
        f"set {edit} (from {low:.3g} to {high:.3g} will do), or GuardedKTOTrainer(balance_weights=True)",
        evidence=f"{classes.desirable:,} desirable rows at weight {classes.desirable_weight:g}, "
        f"{classes.undesirable:,} undesirable at {classes.undesirable_weight:g}",
        severity=None if far else Severity.INFO,
        edits=[edit],
    )


@check("kto-contradictory-labels", Severity.WARNING)
def kto_contradictory_labels(classes: KtoClassFacts) -> Problem | None:
    """The same prompt and completion appear under both labels, and their gradients cancel.

    A warning from 25% of the rows and at least 4; info below that, since raters disagree.
    """
    rows = classes.rows
    if rows is None or classes.is_desirable is None or rows.model.is_multimodal:
        raise NotApplicable
    hashes = rows.detail.row_hash
    found = np.flatnonzero(np.isin(hashes, np.intersect1d(hashes[classes.is_desirable], hashes[~classes.is_desirable])))
    if not len(found):
        return None
    problem = Problem(
        f"{of_all(len(found), len(rows))} have the same completion under both labels",
        "the same answer was used for the True and the False row",
        "take the False row from the rejected answer",
        rows=rows.numbers[found],
        excerpts=[row_excerpt(rows, found[0])],
        severity=warning_by_share(len(found), len(rows), 0.25),
    )
    limit, full = int(rows.counts.length[found].min()), rows.read_full_lengths(found)
    is_cut = limit == rows.counts.length.max() and full is not None and full.longest > limit + 1
    if not is_cut and limit != rows.truncation.max_length:
        return problem
    problem = replace(problem, cause=f"truncation at {limit:,} tokens cuts them off before they differ")
    return with_higher_limit(problem, rows, full, limit, "these rows whole")
