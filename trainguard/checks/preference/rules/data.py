"""KTO's labels, the pairs of DPO, reward models, ORPO, CPO and SimPO, and the settings of their loss."""

from dataclasses import replace

import numpy as np

from trainguard.checks.preference.facts import ObjectiveFacts
from trainguard.core import crashes
from trainguard.core.crashes import Crash
from trainguard.core.excerpts import row_excerpt, rows_answering, text_excerpt
from trainguard.core.facts.base import Array, Scope, Task
from trainguard.core.facts.batches import TargetFacts
from trainguard.core.facts.preference import KTO_RATIO, KtoClassFacts, PairFacts
from trainguard.core.facts.rows import RowFacts
from trainguard.core.limits import IN_THE_CONFIG, with_higher_limit
from trainguard.core.needs import TOKENIZER, Need, need, rows_at_least
from trainguard.core.registry import NotApplicable, Problem, check
from trainguard.core.wording import counted, listed, of_all, of_rows, severity_in, warning_by_share
from trainguard.findings import TOO_FEW_ROWS, Edit, Severity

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
_CELLS_READ = 64
_FLAT = ["no-learning-signal", "prompts-truncated", "stop-token-truncated", "no-stop-token"]
_PAIR_TOKENIZER = Need(TOKENIZER.what, lambda pairs: TOKENIZER.why_not(pairs.chosen))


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
    weights = {"desirable_weight": classes.desirable_weight, "undesirable_weight": classes.undesirable_weight}
    counts = {"desirable_weight": classes.desirable, "undesirable_weight": classes.undesirable}
    if not (off := [name for name, weight in weights.items() if weight <= 0]):
        return None
    values = dict.fromkeys(off, 1.0)
    other_class = sum(weights[name] * counts[name] for name in weights if name not in off)
    if counts[off[0]] and other_class:
        values[off[0]] = float(f"{other_class / counts[off[0]]:.3g}")
    return Problem(
        " and ".join(f"{name}={weights[name]:g}" for name in off) + " leaves rows out of the loss",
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
        f"{of_rows(len(found), rows)} have the same completion under both labels",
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
