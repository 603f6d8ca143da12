"""Rows that are empty, unanswered, or not in the form that the model is prompted in."""

from __future__ import annotations

from collections.abc import Iterable

from trainguard.core.facts.raw import SHAREGPT_ROLES, Flaw, FlawFacts
from trainguard.core.privacy import private
from trainguard.core.registry import NotApplicable, Problem, check
from trainguard.core.wording import listed, of_all, warning_by_share
from trainguard.findings import Severity

_CLEAN = "`trainguard clean` leaves such rows out"
_OF_WRONG_ROLES = [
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


def _in_chats(facts: FlawFacts, flaw: Flaw) -> dict[int, str]:
    if not facts.chat_columns:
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


@check("turns-skipped", Severity.WARNING, explains=_OF_WRONG_ROLES)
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


@check("role-unknown", Severity.WARNING, explains=_OF_WRONG_ROLES)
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


@check("answer-missing", Severity.WARNING, explains=["no-supervised-tokens", "assistant-mask-empty", "mask-inverted"])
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
)
def content_empty(facts: FlawFacts) -> Problem | None:
    """A question, an answer or a text to classify is blank.

    A turn that calls a tool needs no text. A warning from 25% of the rows and at least 4, or all; info below that.
    """
    if not (found := facts.flaws[Flaw.EMPTY]):
        return None
    return Problem(
        f"a text is blank in {of_all(len(found), facts.total)}",
        f"there is nothing but white space in {listed(dict.fromkeys(found.values()))}",
        f"check the name of the field that it is read from, and drop the rows that have none; {_CLEAN}",
        rows=list(found),
        severity=warning_by_share(len(found), facts.total, 0.25),
    )


@check("chat-markup-in-text", Severity.WARNING, explains=["target-has-foreign-text", "double-bos", "content-repeated"])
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
