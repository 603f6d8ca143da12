"""The first rows that a run trains on, and what their tokens alone tell about the task."""

from functools import cache

import numpy as np

from trainguard.checks.learning.baselines import entropy_of, predictability
from trainguard.checks.learning.comparisons import Comparison
from trainguard.core.facts.base import Array, Task
from trainguard.core.facts.ragged import Sequences

_MAX_ROWS, _MAX_TOKENS = 768, 200_000
_ROWS_SEARCHED = 32
# An answer this short is a class in words, with its stop token. One this long is in an input by no accident.
_LABEL_TOKENS, _PHRASE_TOKENS = 4, 4
_ROWS_AN_ANSWER = 16


class Examples:
    """The input and the targets of each row. A causal model's input is its masked prompt."""

    def __init__(self, task: Task, special_ids: frozenset[int], *, has_other_inputs: bool) -> None:
        self._has_other_inputs = has_other_inputs
        self._task, self._special_ids = task, np.array(sorted(special_ids), np.int64)
        self._rows: list[tuple[Array, Array]] = []
        self._tokens = 0
        # Each verdict asks for these, and they change only with the rows.
        self.share_shown, self.loss_of_guessing_answers = (
            cache(self._share_shown),
            cache(self._loss_of_guessing_answers),
        )

    @property
    def is_full(self) -> bool:
        return len(self._rows) >= _MAX_ROWS or self._tokens >= _MAX_TOKENS

    @property
    def has_prompts(self) -> bool:
        return self._task is Task.SEQ2SEQ or any(len(ids) > 1 for ids, _ in self._rows)

    @property
    def answer_length(self) -> float:
        return sum(len(targets) for _, targets in self._rows) / max(len(self._rows), 1)

    def add(self, rows: Sequences, classes: Array | None) -> None:
        self.loss_of_guessing_answers.cache_clear()
        if len(self._rows) < _ROWS_SEARCHED:
            self.share_shown.cache_clear()
        self._tokens += len(rows.ids.values)
        for index in range(len(rows)):
            ids = rows.ids.row(index)
            if classes is not None:
                self._rows.append((ids, classes[index : index + 1]))
            elif rows.labels is not None:
                self._add_tokens(ids, rows.labels.row(index))

    def _add_tokens(self, ids: Array, labels: Array) -> None:
        is_target = labels >= 0
        if self._task is Task.SEQ2SEQ:
            self._rows.append((ids, labels[is_target]))
        elif len(ids) == len(labels) and is_target.any():
            given = ids[is_target] if self._task is Task.MASKED else ids[: is_target.argmax()]
            self._rows.append((given, labels[is_target]))

    def _loss_of_guessing_answers(self) -> float | None:
        """Where the answers are a few class names: the loss for each token of giving each as often as it occurs."""
        answers = [targets.tobytes() for _, targets in self._distinct_rows()]
        if self._task not in (Task.CAUSAL, Task.SEQ2SEQ) or not 1 < len(set(answers)) <= len(answers) / _ROWS_AN_ANSWER:
            return None
        return entropy_of(answers) / self.answer_length if self.answer_length <= _LABEL_TOKENS else None

    def predictability(self) -> Comparison | None:
        """Whether naive Bayes can predict the classes or the answers. None if tokens are not all the input."""
        if self._has_other_inputs:
            return None
        distinct = self._distinct_rows()
        classes = np.unique([targets.tobytes().hex() for _, targets in distinct], return_inverse=True)[1]
        return predictability([ids for ids, _ in distinct], classes)

    def _share_shown(self) -> float | None:
        """The share of the targets that can be copied from the input. None if there are too few to tell.

        A masked language model copies a token that is not masked. Other models copy an answer that ends their input.
        """
        rows = self._rows[:_ROWS_SEARCHED]
        if self._task is Task.MASKED and rows:
            given, targets = map(np.concatenate, zip(*rows, strict=True))
            # With no mask token in the input, it is another objective, such as correcting spelling.
            has_masks = np.isin(given[given != targets], self._special_ids).sum() * 2 >= (given != targets).sum()
            return float((given == targets).mean()) if has_masks and len(targets) >= _ROWS_SEARCHED else None
        texts = [(self._words(ids), self._words(targets)) for ids, targets in rows]
        texts = [(given, answer) for given, answer in texts if len(given) and len(answer) >= _PHRASE_TOKENS]
        if len(texts) < _ROWS_SEARCHED / 2:
            return None
        # The first token of an answer may be spelled with or without a space.
        return float(np.mean([given.tobytes().endswith(answer[1:].tobytes()) for given, answer in texts]))

    def _distinct_rows(self) -> list[tuple[Array, Array]]:
        """A later epoch brings the same rows again. An image model's rows differ in more than their tokens."""
        rows = {ids.tobytes() + targets.tobytes(): (ids, targets) for ids, targets in self._rows}
        return self._rows if self._has_other_inputs else list(rows.values())

    def _words(self, ids: Array) -> Array:
        return np.asarray(ids[~np.isin(ids, self._special_ids)], np.int64)
