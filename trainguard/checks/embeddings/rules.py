"""The rows of sentence-transformers, beside the loss that compares them."""

import re
from itertools import combinations

import numpy as np

from trainguard.core.crashes import Crash
from trainguard.core.excerpts import text_excerpt
from trainguard.core.facts.base import Array, Scope
from trainguard.core.facts.text_columns import Comparison, TextColumnFacts
from trainguard.core.needs import need
from trainguard.core.privacy import private
from trainguard.core.registry import NotApplicable, Problem, check
from trainguard.core.wording import (
    ENOUGH_ROWS,
    NEARLY_ALL,
    counted,
    listed,
    of_all,
    quoted,
    severity_in,
    warning_by_share,
)
from trainguard.findings import Edit, Excerpt, Severity

_FLAT = ["no-learning-signal"]
_ID_NAME = re.compile(r"(.*_)?(id|ids|idx|index|uid|uuid)|[qp]id|docid", re.IGNORECASE)
_NEGATIVE_NAME = re.compile(r"(hard_)?neg(ative)?(_?\d+)?|rejected|contradiction", re.IGNORECASE)
# As in sentence1, text_a, textA, or a letter alone.
_NUMBERING = re.compile(r"_?\d+$|(^|_)[abAB]$|(?<=[a-z])[AB]$")
_TEXTS_READ = 16
# A teacher's cosine can pass 1 by its rounding.
_TOLERANCE = 0.02
_USUAL_BATCH = 16
_STRINGS = need(
    "columns of strings",
    lambda facts: facts.columns and set(facts.columns) <= set(facts.hashes),
    "not every input column holds strings",
)


def _names(columns: tuple[str, ...] | list[str]) -> str:
    return private(listed(map(quoted, columns), 6))


def _excerpts(facts: TextColumnFacts, position: int, *columns: str) -> list[Excerpt]:
    return [
        text_excerpt(f"column {facts.columns.index(name) + 1}", facts.read_text(position, name)) for name in columns
    ]


def _is_enough(facts: TextColumnFacts) -> bool:
    """The first rows of a stream may all belong to one question."""
    return len(facts) >= ENOUGH_ROWS and facts.origin.is_conclusive


def _holds_ids(facts: TextColumnFacts, column: str) -> bool:
    if column not in facts.hashes or not _ID_NAME.fullmatch(column):
        return False
    return not any(" " in facts.read_text(position, column) for position in range(min(len(facts), _TEXTS_READ)))


def _remove(columns: list[str] | tuple[str, ...]) -> str:
    return f"dataset.remove_columns([{private(', '.join(map(quoted, columns)))}])"


@check(
    "text-columns-misread",
    Severity.ERROR,
    explains=["texts-identical", "in-batch-duplicates", "loading-crashes", *_FLAT],
    eval_sets=True,
    crashes=[Crash(kind, r"sentence_transformers\.") for kind in (ValueError, AssertionError, TypeError)],
    assumes_library=True,
)
def text_columns_misread(facts: TextColumnFacts) -> Problem | None:
    """The loss reads the columns in other roles than they were meant for.

    Every column but the label is an input, and only their order gives them a role. An error where the loss lacks its
    label or a text, or gets numbers for a text. A warning for a column of ids, for a text that the loss has no place
    for, and for a column that is named as a negative and stands where the positive should.
    """
    loss, columns = facts.loss, facts.columns
    evidence = f"the inputs are {_names(columns)}"
    if loss.needs_label and not facts.label_column:
        cause = f"a label is looked for only under the names {listed(map(quoted, facts.label_names), 4)}"
        likely = [name for name in facts.number_columns if not _ID_NAME.fullmatch(name)]
        fix = "add a label column, or use MultipleNegativesRankingLoss for pairs that all match"
        if likely:
            fix = f'dataset.rename_column({private(quoted(likely[-1]))}, "label")'
        return Problem(f"{loss.name} needs a label, and the rows have none", cause, fix, evidence)
    if stray := [name for name in columns if name in facts.number_columns or _holds_ids(facts, name)]:
        return Problem(
            f"{_names(stray)} would be encoded as text",
            f"every column but the label is an input, and {loss.name} reads them by their order",
            _remove(stray),
            evidence,
            severity=None if facts.number_columns else Severity.WARNING,
        )
    takes = f"{loss.name} reads {loss.comparison.value.partition(';')[0]}"
    if len(columns) < loss.texts:
        message = f"the rows have {counted(len(columns), 'text')}, and the loss needs {loss.texts}"
        return Problem(message, takes, "add the missing column, or choose a loss for such rows", evidence)
    if len(columns) > loss.texts and loss.comparison is not Comparison.RANKING:
        message = f"the rows have {len(columns)} texts, and the loss reads {loss.texts}"
        fix = f"keep only the columns that it is to compare, as in {_remove(columns[loss.texts :])}"
        return Problem(message, takes, fix, evidence, severity=Severity.WARNING)
    negatives = [name for name in columns if _NEGATIVE_NAME.fullmatch(name)]
    others = [name for name in columns if name not in negatives]
    if loss.needs_label or len(others) < 2 or not set(negatives) & set(columns[:2]):
        return None
    return Problem(
        f"{_names(negatives[:1])} is trained as a match",
        f"{takes}, in that order, whatever the columns are called",
        f"dataset.select_columns([{private(', '.join(map(quoted, [*others, *negatives])))}])",
        evidence,
        severity=Severity.WARNING,
    )


def _are_two_views(facts: TextColumnFacts, first: str, second: str) -> bool:
    """SimCSE gives a text twice, and learns from the noise of dropout. A query and an answer are no such pair."""
    stems = {_NUMBERING.sub("", name) for name in (first, second)}
    return facts.has_dropout and (len(stems) == 1 or facts.columns == ("anchor", "positive"))


def _are_among_the_matches(facts: TextColumnFacts, found: Array) -> bool:
    """Whether these pairs are all labeled as matches, and pairs of different texts are so too."""
    if facts.labels is None:
        return False
    labels = facts.labels[facts.numbers]
    is_match = labels == (labels[found[0]] if facts.loss.classes else np.nanmax(labels))
    return bool(is_match[found].all() and len(found) < NEARLY_ALL * is_match.sum())


@check("texts-identical", Severity.ERROR, explains=["in-batch-duplicates", *_FLAT], needs=[_STRINGS])
def texts_identical(facts: TextColumnFacts) -> Problem | None:
    """Two texts of a row are the same, or a column holds one text throughout, so there is nothing to tell apart.

    A negative that equals the positive is judged as `pairs-identical` is. Any other two equal texts are a warning from
    25% of the rows, and an error if every scored pair is so. It is info where they are labeled as matches beside other
    matches, as in SetFit. So is an anchor that is its own positive, as in SimCSE, where the model has dropout and the
    columns are not named for different texts. Columns with different prompts or routes differ.
    """
    columns, hashes = facts.columns[: None if facts.loss.comparison is Comparison.RANKING else 3], facts.hashes
    problems = [_identical(facts, *pair) for pair in combinations(columns, 2) if pair[0] in columns[:2]]
    for name in columns:
        if _is_enough(facts) and (hashes[name] == hashes[name][0]).all():
            return Problem(
                f"{_names([name])} holds the same text in {of_all(len(facts), len(facts))}",
                "the code that fills it does not use the row, or it is no input and was left in the dataset",
                "make it from each row's own fields, or remove the column",
                excerpts=_excerpts(facts, 0, name),
                severity=Severity.WARNING,
            )
    return max(filter(None, problems), key=lambda problem: Severity(problem.severity or "error").weight, default=None)


def _identical(facts: TextColumnFacts, first: str, second: str) -> Problem | None:
    found = np.flatnonzero(facts.hashes[first] == facts.hashes[second])
    # A few such rows are normal, and may be all that a stream's first batch holds.
    is_early = not facts.origin.is_conclusive and len(facts) < ENOUGH_ROWS
    if not len(found) or is_early or facts.views.get(first) != facts.views.get(second):
        return None
    cause, severity = "both were read from the same field", warning_by_share(len(found), len(facts), 0.25)
    fix = "check the mapping to these columns"
    if len(found) < len(facts):
        fix += ", and filter out the rows where they are equal"
    if facts.loss.needs_label and _are_among_the_matches(facts, found):
        severity = Severity.INFO
    elif facts.loss.needs_label:
        severity = Severity.ERROR if len(found) == len(facts) and _is_enough(facts) else severity
    elif first != facts.columns[0]:
        cause += ", or the search for negatives did not leave out the positive"
        # The other negatives of a ranking loss still teach something.
        is_only_negative = facts.loss.comparison is Comparison.TRIPLET or len(facts.columns) == 3
        judge = severity_in(facts.origin, len(found), len(facts))
        severity = judge if is_only_negative else warning_by_share(len(found), len(facts))
    elif second == facts.columns[1] and len(found) >= NEARLY_ALL * len(facts):
        cause += "; only dropout then tells them apart, which SimCSE does on purpose"
        severity = Severity.INFO if _are_two_views(facts, first, second) else severity
    return Problem(
        f"{_names([first])} and {_names([second])} are identical in {of_all(len(found), len(facts))}",
        cause,
        fix,
        rows=facts.numbers[found],
        excerpts=_excerpts(facts, found[0], first),
        severity=severity,
    )


def _times_among(values: Array, pool: Array) -> Array:
    pool = np.sort(pool)
    return np.asarray(pool.searchsorted(values, "right") - pool.searchsorted(values, "left"))


@check("in-batch-duplicates", Severity.WARNING, needs=[_STRINGS])
def in_batch_duplicates(facts: TextColumnFacts) -> Problem | None:
    """Texts repeat so often that a row's own answer is among the negatives of its batch.

    A ranking loss takes every other row's texts as wrong answers. That is false where another row has the same
    positive or the same anchor. A warning when random batches do that to 20% of the rows; info from 2%.
    """
    loss = facts.loss
    if loss.comparison is not Comparison.RANKING or len(facts.columns) < 2:
        raise NotApplicable
    if not facts.draws_at_random or loss.drops_false_negatives or not _is_enough(facts):
        return None
    anchors, positives, *negatives = (facts.hashes[name] for name in facts.columns)
    in_own_row = 1 + sum(negative == positives for negative in negatives)
    same_answer = _times_among(positives, np.concatenate([positives, *negatives])) - in_own_row
    same_anchor = _times_among(anchors, anchors) - 1
    rivals = np.minimum(np.maximum(same_answer, same_anchor) / (len(facts) - 1), 1)
    size = min(facts.batch_size, len(facts))
    if (share := float(np.mean(1 - (1 - rivals) ** (size - 1)))) < 0.02:
        return None
    column = facts.columns[0 if same_anchor.sum() > same_answer.sum() else 1]
    edit = Edit("batch_sampler", "no_duplicates")
    return Problem(
        f"about {share:.0%} of the rows get a right answer as an in-batch negative",
        f"texts repeat between rows, and {loss.name} pushes each anchor away from all other rows of its batch",
        f"set {edit}, which keeps duplicates out of one batch",
        evidence=f"{_names([column])} has {len(np.unique(facts.hashes[column])):,} different texts "
        f"in {len(facts):,} rows, and a batch has {size:,} rows",
        rows=facts.numbers[rivals > 0],
        excerpts=_excerpts(facts, int(rivals.argmax()), column),
        severity=None if share >= 0.2 else Severity.INFO,
        edits=[edit],
    )


@check("nothing-to-contrast", Severity.ERROR, explains=_FLAT, assumes_library=True)
def nothing_to_contrast(facts: TextColumnFacts) -> Problem | None:
    """The loss compares a row with the others of its batch, and no batch can hold what it needs.

    Pairs with no negative column need two rows a batch, and so do scores that are only ranked. A batch triplet loss
    needs three, and some class with two rows. Gradient accumulation adds no negatives.
    """
    loss, is_grouped = facts.loss, facts.loss.comparison is Comparison.GROUPS
    is_bare_ranking = loss.comparison is Comparison.RANKING and len(facts.columns) == 2
    if not (is_grouped or is_bare_ranking or loss.ranks_scores):
        raise NotApplicable
    if facts.batch_size < (3 if is_grouped else 2):
        edit = Edit("per_device_train_batch_size", _USUAL_BATCH)
        return Problem(
            f"a batch of {counted(facts.batch_size, 'row')} gives {loss.name} nothing to compare",
            "it takes its negatives from the same batch, and gradient accumulation does not add any",
            f"set {edit}, or more",
            edits=[edit],
        )
    labels = facts.labels
    if not is_grouped or labels is None or facts.origin.scope is Scope.SAMPLE or len(np.unique(labels)) < len(labels):
        return None
    return Problem(
        "no two rows have the same label, so no text has a positive",
        f"{loss.name} takes the label for a class, and these are as many as the rows",
        "give the texts that belong together one label",
    )


@check("scores-out-of-range", Severity.ERROR, eval_sets=True, assumes_library=True)
def scores_out_of_range(facts: TextColumnFacts) -> Problem | None:
    """Scores lie outside what the loss can reach.

    A cosine ends at 1, so a score of 2 and one of 5 both pull a pair together. A contrastive or binary loss takes 0 to
    1, and OnlineContrastiveLoss leaves out every pair that is neither. An error from 25% of the rows, and a warning
    below that. CoSENTLoss and AnglELoss only rank the scores, and take any.
    """
    loss, scores = facts.loss, facts.labels
    if loss.score_range is None or scores is None:
        raise NotApplicable
    low, high = loss.score_range
    is_outside = (scores < low - _TOLERANCE) | (scores > high + _TOLERANCE)
    if loss.is_binary:
        is_outside = (scores != low) & (scores != high)
    if not len(found := np.flatnonzero(is_outside & np.isfinite(scores))):
        return None
    finite, name = scores[np.isfinite(scores)], quoted(facts.label_column)
    least, most = float(finite.min()), float(finite.max())
    if loss.is_binary:
        value = f"int(row[{name}] > {(least + most) / 2:g})"
    elif least >= 0:
        value = f"row[{name}] / {most:g}"
    else:
        value = f"(row[{name}] + {-least:g}) / {(most - least) or 1:g}"
    wanted = f"{low:g} or {high:g}" if loss.is_binary else f"from {low:g} to {high:g}"
    fix = f"rescale them, as in dataset.map(lambda row: {{{name}: {value}}})"
    is_most = 4 * len(found) >= len(scores) and (facts.origin.is_conclusive or len(found) >= 4)
    return Problem(
        f"the scores run from {least:g} to {most:g}, and {loss.name} needs them {wanted}",
        "it leaves out every other pair" if loss.is_binary else "no output of the model can match a score out of range",
        fix if is_most or not facts.origin.is_conclusive else f"filter out these rows, or {fix}",
        evidence=f"out of range in {of_all(len(found), len(scores))}",
        rows=found,
        severity=None if is_most and not facts.origin.is_eval else Severity.WARNING,
    )


@check("mismatches-trained-as-matches", Severity.WARNING, explains=["in-batch-duplicates"])
def mismatches_trained_as_matches(facts: TextColumnFacts) -> Problem | None:
    """Pairs are labeled as matching or not, and the loss reads no label, so it pulls them all together.

    A warning when the labels of a ranking loss's pairs are 1 and either 0 or -1, and 10% of them are not 1. Two
    equal texts match whatever their label, which is then left over from another task.
    """
    labels = facts.labels
    if facts.loss.comparison is not Comparison.RANKING or labels is None or len(facts.columns) != 2:
        raise NotApplicable
    if set(np.unique(labels).tolist()) not in ({0, 1}, {-1, 1}):
        return None
    if len(facts.hashes) == 2 and np.array_equal(facts.hashes[facts.columns[0]], facts.hashes[facts.columns[1]]):
        return None
    found = np.flatnonzero(labels != 1)
    return Problem(
        f"{of_all(len(found), len(labels), 'pair')} are labeled {labels.min():g}, and are trained as matches",
        f"{facts.loss.name} reads no label, and takes the second text of every row for a right answer",
        f"keep the matches with dataset.filter(lambda row: row[{quoted(facts.label_column)}] == 1), "
        "or use a loss for labeled pairs",
        rows=found,
        severity=warning_by_share(len(found), len(labels)),
    )
