"""Single rows that are blank, unanswered or under a wrong role, and labels that are misspelled or contradictory."""

import difflib
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from trainguard.core.excerpts import row_excerpt
from trainguard.core.facts.base import Array
from trainguard.core.facts.batches import LabeledFacts, plain_spelling
from trainguard.core.facts.raw import SHAREGPT_ROLES, Flaw, FlawFacts
from trainguard.core.needs import NO_RAW_ROWS, need
from trainguard.core.privacy import private
from trainguard.core.registry import NotApplicable, Problem, check
from trainguard.core.wording import listed, of_all, of_rows, warning_by_share
from trainguard.findings import Severity

_CLEAN = "`trainguard clean` leaves such rows out"
_SYMPTOMS_OF_WRONG_ROLES = [
    "rows-identical",
    "answers-identical",
    "answers-empty",
    "answer-missing",
    "content-lost",
    "marked-turns-trained",
    "eval-rows-in-train",
    "no-stop-token",
    "no-supervised-tokens",
    "assistant-mask-empty",
]
# A typo is rare beside the class that was meant, and nearly all of its letters agree.
_MAX_TYPOS = 0.05
_MIN_LIKENESS = 0.85
_MAX_CLASSES_COMPARED = 500
_RAW_TEXT = need("the raw rows", lambda facts: facts.has_messages or not facts.may_lack_raw_rows, NO_RAW_ROWS)
_RAW_CHATS = need("the raw rows", lambda facts: not facts.may_lack_raw_rows, NO_RAW_ROWS)


def _in_chats(facts: FlawFacts, flaw: Flaw) -> dict[int, str]:
    # The headers of rendered turns show their roles, and nothing else.
    if not facts.chat_columns or not (facts.has_messages or flaw is Flaw.ROLE_UNKNOWN):
        raise NotApplicable
    return dict(facts.flaws[flaw])


def _named(details: Iterable[str]) -> str:
    return private(listed(map(repr, dict.fromkeys(details))))


def _rename_roles(facts: FlawFacts) -> str:
    if None in facts.usual_roles.values() or facts.origin.is_raw_data or not facts.has_messages:
        return 'rename the roles to "system", "user", "assistant" and "tool" before the chats are rendered'
    # SFTTrainer may have renamed the columns and keys since, so only `clean` works on the dataset as it was given.
    if set(facts.usual_roles) <= SHAREGPT_ROLES.keys():
        return "train on trainguard.clean(dataset, tokenizer).dataset, which renames ShareGPT's roles"
    renamed = f'{{**m, "role": {private(dict(facts.usual_roles))}.get(m["role"], m["role"])}}'
    columns = ", ".join(f'"{name}": [{renamed} for m in row["{name}"]]' for name in facts.chat_columns)
    return f"rename them: dataset.map(lambda row: {{{columns}}})"


@check("turns-skipped", Severity.WARNING, explains=_SYMPTOMS_OF_WRONG_ROLES, needs=[_RAW_CHATS])
def turns_skipped(facts: FlawFacts) -> Problem | None:
    """The chat template silently leaves out turns whose role it does not know.

    A warning from 10% of the rows and at least 4, or all; info below that.
    """
    if not (found := _in_chats(facts, Flaw.ROLE_SKIPPED)):
        return None
    fix = _rename_roles(facts)
    if set(found.values()) <= {"system", "tool"}:
        fix = "use a chat template that renders this role, or move its text into a user turn"
    return Problem(
        f"the chat template leaves out turns in {of_all(len(found), facts.total)}",
        f"it renders nothing for the role {_named(found.values())}",
        fix,
        rows=list(found),
        severity=warning_by_share(len(found), facts.total),
    )


@check("role-unknown", Severity.WARNING, explains=_SYMPTOMS_OF_WRONG_ROLES)
def role_unknown(facts: FlawFacts) -> Problem | None:
    """Turns are trained under a role that the model will never be prompted with, such as ShareGPT's "gpt".

    Many templates write any role into the turn's header. The standard roles pass, and so does one that the template
    names. A warning from 10% of the rows and at least 4, or all; info below that.
    """
    if not (found := _in_chats(facts, Flaw.ROLE_UNKNOWN)):
        return None
    return Problem(
        f"{of_all(len(found), facts.total)} have turns under the role {_named(facts.usual_roles)}",
        'the chat template writes each role as it is, and the model will be prompted with "user" and "assistant"',
        _rename_roles(facts),
        rows=list(found),
        severity=warning_by_share(len(found), facts.total),
    )


@check(
    "answer-missing",
    Severity.WARNING,
    explains=["no-supervised-tokens", "assistant-mask-empty", "mask-inverted"],
    needs=[_RAW_CHATS],
)
def answer_missing(facts: FlawFacts) -> Problem | None:
    """Chats have no assistant turn, and so nothing to teach.

    A warning from 10% of the rows and at least 4, or all; info below that.
    """
    if not (found := _in_chats(facts, Flaw.NO_ANSWER)):
        return None
    return Problem(
        f"there is no assistant turn in {of_all(len(found), facts.total)}",
        f"{listed(dict.fromkeys(found.values()))} holds only the turns that ask",
        f"add the answers, or drop these rows; {_CLEAN}",
        rows=list(found),
        severity=warning_by_share(len(found), facts.total),
    )


@check(
    "content-empty",
    Severity.WARNING,
    explains=["answers-empty", "pair-side-empty", "rows-identical", "text-under-two-labels"],
    needs=[_RAW_TEXT],
)
def content_empty(facts: FlawFacts) -> Problem | None:
    """A question, an answer or a text to classify is blank.

    A turn that calls a tool needs no text. A warning from 25% of the rows and at least 4, or all; info below that.
    """
    if not facts.has_messages:
        raise NotApplicable
    if not (found := facts.flaws[Flaw.EMPTY]):
        return None
    return Problem(
        f"a text is blank in {of_all(len(found), facts.total)}",
        f"there is nothing but white space in {listed(dict.fromkeys(found.values()))}",
        f"check the name of the field that it is read from, and drop the rows that have none; {_CLEAN}",
        rows=list(found),
        severity=warning_by_share(len(found), facts.total, 0.25),
    )


@check(
    "chat-markup-in-text",
    Severity.WARNING,
    explains=["target-has-foreign-text", "double-bos", "content-repeated"],
    needs=[_RAW_CHATS],
)
def chat_markup_in_text(facts: FlawFacts) -> Problem | None:
    """A message holds the tags that open or close a turn, and the chat template adds its own around them.

    The model then learns to stop early, or to write the user's turn. In an answer, the tags of other well-known
    templates count too. A warning from 10% of the rows and at least 4, or all; info below that.
    """
    if not (found := _in_chats(facts, Flaw.MARKUP)):
        return None
    return Problem(
        f"a message holds chat markup in {of_all(len(found), facts.total)}",
        f"{listed(dict.fromkeys(found.values()))} is in the text itself, as when a chat template was applied twice, "
        "or an answer was decoded with its special tokens",
        f"keep only the words in each message, and leave the tags to the template; or {_CLEAN}",
        rows=list(found),
        severity=warning_by_share(len(found), facts.total),
    )


def _class_sizes(facts: LabeledFacts) -> Array:
    if not facts.names:
        raise NotApplicable
    return np.bincount(facts.classes[facts.classes >= 0], minlength=len(facts.names))


def _misspelled(facts: LabeledFacts, meant: dict[int, int], cause: str, severity: Severity | None = None) -> Problem:
    found = np.flatnonzero(np.isin(facts.classes, list(meant)))
    renames = {facts.names[wrong]: facts.names[right] for wrong, right in meant.items()}
    fix = f"before the labels are numbered, replace them by this mapping: {private(renames)}"
    if severity is Severity.INFO:
        fix = "read these rows, and correct the label where it is a typo; a rare class can have a similar name"
    return Problem(
        f"one class is spelled in two ways, and {of_all(len(found), len(facts.rows))} would be a class of their own",
        cause,
        fix,
        evidence=private(listed(f"{wrong!r} beside {right!r}" for wrong, right in renames.items())),
        rows=facts.rows.numbers[found],
        severity=severity,
    )


@check("class-spelt-twice", Severity.WARNING, explains=["text-under-two-labels"], eval_sets=True)
def class_spelt_twice(facts: LabeledFacts) -> Problem | None:
    """Labels differ only by case or spaces, so that one class becomes two.

    The names come from the data, its `ClassLabel` or the model's `id2label`. Names of one letter may differ by case on
    purpose, and are left alone. A name that is nearly another's, and has under 5% as many rows, gives info.
    """
    sizes = _class_sizes(facts)
    by_spelling: dict[str, list[int]] = defaultdict(list)
    for number in np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)].tolist():
        if facts.names[number].strip():
            by_spelling[plain_spelling(facts.names[number])].append(number)
    if meant := {other: group[0] for group in by_spelling.values() for other in group[1:]}:
        return _misspelled(facts, meant, "the labels differ only by case or spaces")
    names = list(by_spelling)[:_MAX_CLASSES_COMPARED]
    for name in (name for name in names if name.isalpha()):
        (rare,) = by_spelling[name]
        common = [other for other in names if sizes[rare] <= _MAX_TYPOS * sizes[by_spelling[other][0]]]
        for near in difflib.get_close_matches(name, common, 1, _MIN_LIKENESS):
            meant[rare] = by_spelling[near][0]
    return _misspelled(facts, meant, "the rarer one looks like a typo", Severity.INFO) if meant else None


@check("class-blank", Severity.WARNING, eval_sets=True)
def class_blank(facts: LabeledFacts) -> Problem | None:
    """A blank label was numbered as a class of its own."""
    blank = [number for number in np.flatnonzero(_class_sizes(facts)) if not facts.names[number].strip()]
    if not len(found := np.flatnonzero(np.isin(facts.classes, blank))):
        return None
    return Problem(
        f"the label is blank in {of_all(len(found), len(facts.rows))}",
        "these rows were never labeled, and the model would learn that as a class",
        "label these rows, or drop them before the labels are numbered",
        rows=facts.rows.numbers[found],
    )


@check("eval-class-not-in-train", Severity.WARNING, eval_sets=True)
def eval_class_not_in_train(facts: LabeledFacts) -> Problem | None:
    """An eval file has labels that the train file lacks, so the model can never predict them.

    A warning from 25% of the eval rows and at least 4, or all; info below that, since rare classes fall on one side.
    """
    if not facts.names or not facts.train_names:
        raise NotApplicable
    trained = set(facts.train_names)
    unseen = [number for number, name in enumerate(facts.names) if name not in trained]
    if not len(found := np.flatnonzero(np.isin(facts.classes, unseen))):
        return None
    return Problem(
        f"{of_all(len(found), len(facts.rows))} have a label that is not in the train set",
        "the two files name their classes differently, or were split while sorted by class",
        "give each class one name in both files, and shuffle the rows before they are split",
        evidence=private(
            f"{listed(repr(facts.names[number]) for number in unseen)}; "
            f"the train set has {listed(map(repr, facts.train_names))}"
        ),
        rows=facts.rows.numbers[found],
        severity=warning_by_share(len(found), len(facts.rows), 0.25),
    )


@check("text-under-two-labels", Severity.WARNING)
def text_under_two_labels(facts: LabeledFacts) -> Problem | None:
    """The same text has different labels in different rows.

    Texts are compared by their tokens. A warning from 25% of the rows and at least 4; info below that, since raters
    disagree. It is info too for a model with its own code, which may read more than the tokens.
    """
    rows, labeled = facts.rows, np.flatnonzero(facts.classes >= 0)
    order = labeled[np.argsort(rows.detail.row_hash[labeled])]
    hashes, classes = rows.detail.row_hash[order], facts.classes[order]
    disputed = hashes[1:][(hashes[1:] == hashes[:-1]) & (classes[1:] != classes[:-1])]
    if not len(found := np.sort(order[np.isin(hashes, disputed)])):
        return None
    cause = "the text was labeled twice in different ways, or a row for each of its labels was written"
    if len(set(rows.counts.length[found].tolist())) == 1 < len(set(rows.counts.length.tolist())) and len(found) > 2:
        cause = f"these rows are all {rows.counts.length[found[0]]:,} tokens long, and may differ past a truncation"
    has_own_code = rows.model.custom_inputs or rows.model.custom_loss
    return Problem(
        f"{of_rows(len(found), rows)} have a text that also has another label",
        cause,
        "keep one label for each text; if a text may have several, train with multi-label targets",
        rows=rows.numbers[found],
        excerpts=[row_excerpt(rows, found[0])],
        severity=Severity.INFO if has_own_code else warning_by_share(len(found), len(rows), 0.25),
    )
