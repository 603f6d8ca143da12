"""Add up the numbers of a run's steps and evaluations, live or from its log, into its scorecard."""

from __future__ import annotations

import math
import re
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from trainguard.checks.learning.baselines import Scores, score_comparisons
from trainguard.checks.learning.comparisons import (
    Comparison,
    Series,
    above_baseline,
    below_baseline,
    fall_of,
    outcome_of,
    outcome_of_run,
)
from trainguard.checks.learning.facts import HAVE_A_POLICY, Movement, OptimizerSettings, Progress, ResultFacts
from trainguard.core.facts.base import Origin, Task
from trainguard.core.facts.training import Evaluation
from trainguard.scorecard import Measure, Outcome, Scorecard

# The names of the measures that rules look up.
TRAIN_LOSS, STOP_PROBABILITY, TARGETS_SHOWN = "train loss", "stop token probability", "targets shown by the input"
CHOSEN_LONGER, NOT_BLANK, EPOCHS = "chosen answer is the longer", "frames that are not blank", "epochs"
PEAK_LOSS, REWARD_OF = "peak train loss", "reward "
PREFERENCE = (Task.PAIRS, Task.KTO, Task.REWARD)
LANGUAGE = (Task.CAUSAL, Task.MASKED, Task.SEQ2SEQ)

# TRL's names for the share of pairs that are ranked right, and for the mean of one reward function.
_PAIR_ACCURACY = ("rewards/accuracies", "accuracy")
_ONE_REWARD = re.compile(r"rewards/(?!(?:chosen|rejected|margins|accuracies)(?:_sum)?$)([^/]+)(?:/mean)?")
# What is followed beside those: the name in the log, the name in the scorecard, and whether it is a share.
_FOLLOWED = {
    "logps/chosen": ("chosen log-likelihood", False),
    "rewards/margins": ("reward margin", False),
    "completions/mean_length": ("completion length", False),
    "completion_length": ("completion length", False),
    "completions/clipped_ratio": ("completions truncated", True),
    STOP_PROBABILITY: (STOP_PROBABILITY, True),
    NOT_BLANK: (NOT_BLANK, True),
}
_STEPS_KEPT = 256
_METRICS_SHOWN = 4
# The squares of larger values would overflow. NaN is not below it either.
_HUGE = 1e100
_MIN_STEPS, _STEPS_TO_MOVE, FEW_STEPS = 8, 20, 50
# A fifth of the lowest learning rates that published recipes use on all weights.
_LOWEST_RATE, _LOWEST_POLICY_RATE = 2e-7, 2e-8


@cache
def is_followed(name: str) -> bool:
    return name in (*_FOLLOWED, *_PAIR_ACCURACY, "reward", "reward_std") or bool(_ONE_REWARD.fullmatch(name))


@dataclass(frozen=True)
class _EvalSet:
    first: Evaluation
    latest: Evaluation
    scores: Scores | None


class Results:
    """Takes the numbers as they come. Its memory, and the cost of a verdict, do not grow with the run."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._series: dict[str, Series] = defaultdict(Series)
        self._first_scores: Scores | None = None
        self._scores: deque[tuple[int, Scores]] = deque(maxlen=_STEPS_KEPT)
        self._eval_sets: dict[str, _EvalSet] = {}
        # The loss of a uniform guess, and that of a guess which knows how common each answer is.
        self.guessing: float | None = None
        self.guessing_answers: float | None = None
        # Whether a loss that does not fall from its start shows that nothing was learned.
        self.must_fall = False
        self.has_stock_loss, self.is_multi_label = True, False

    def add(self, metrics: Mapping[str, float]) -> None:
        """One step's loss and metrics, or one entry of a log, under the names that the log gives them."""
        for name, value in metrics.items():
            if (name == "loss" or is_followed(name)) and abs(value) < _HUGE:
                self._series[name].add(value)

    def add_scores(self, step: int, scores: Scores) -> None:
        self._first_scores = self._first_scores or scores
        self._scores.append((step, scores))

    def add_evaluation(self, name: str, evaluation: Evaluation, scores: Scores | None, *, keeps_best: bool) -> None:
        """`name` is the key of its loss in the log. A run that goes back to its best checkpoint is judged by that."""
        earlier = self._eval_sets.get(name)
        if earlier and keeps_best and earlier.latest.step and earlier.latest.loss < evaluation.loss:
            evaluation, scores = replace(earlier.latest, step=evaluation.step), earlier.scores
        self._eval_sets[name] = _EvalSet(earlier.first if earlier else evaluation, evaluation, scores)

    def fits_train_rows(self, step: int) -> bool:
        return outcome_of(self._train_comparisons(step)) is Outcome.LEARNED

    def facts(
        self,
        progress: Progress,
        optimizer: OptimizerSettings,
        others: Sequence[Measure],
        movement: Movement | None,
    ) -> ResultFacts:
        """`others` are further measures to show."""
        step, card = progress.step, self._scorecard(progress, others)
        if movement is not None and (movement.steps < _STEPS_TO_MOVE or not math.isfinite(movement.distance)):
            movement = None
        lowest = _LOWEST_POLICY_RATE if self._task in HAVE_A_POLICY else _LOWEST_RATE
        is_partial = optimizer.has_adapter or optimizer.trains_only_a_head
        is_still = movement is not None and movement.effective_rate < lowest * (5 if is_partial else 1)
        is_still = is_still and card.outcome is not Outcome.LEARNED
        held_out = next(iter(self._eval_sets.values()), None)
        return ResultFacts(
            task=self._task,
            origin=Origin(detail="the whole run" if progress.is_last else f"the run up to step {step:,}"),
            scorecard=replace(card, outcome=Outcome.NOTHING) if is_still else card,
            progress=progress,
            optimizer=optimizer,
            fits_train_rows=self.fits_train_rows(step),
            movement=movement,
            are_weights_still=is_still,
            scores=(held_out.scores if held_out and _is_recent(held_out, step) else None) or self._of_train(step),
            is_multi_label=self.is_multi_label,
        )

    def _scorecard(self, progress: Progress, others: Sequence[Measure]) -> Scorecard:
        step = progress.step
        train = self._train_comparisons(step)
        held_out = [self._eval_comparisons(name, eval_set, step) for name, eval_set in self._eval_sets.items()]
        is_language_model = self._task in LANGUAGE and not self.guessing_answers
        outcome, decisive = outcome_of_run(train, held_out, has_baseline=not is_language_model)
        # A language model's first updates lower its loss on any text, and change little of what it writes.
        has_fallen_far = any(found.gain > 0.3 * (found.measure.start or 0) for found in train)
        if is_language_model and outcome is Outcome.LEARNED and step < FEW_STEPS and not has_fallen_far:
            outcome = Outcome.LITTLE
        has_gained = outcome in (Outcome.LEARNED, Outcome.LITTLE)
        if step < _MIN_STEPS or not (has_gained or progress.is_long_enough):
            outcome = Outcome.TOO_SHORT
        shown = [found.measure for found in decisive if found is decisive[0] or found.is_better or not has_gained][:2]
        compared = (found.measure for group in (*held_out, train) for found in group)
        measures = [replace(measure, is_decisive=measure in shown) for measure in compared]
        named = {measure.name: measure for measure in (*self._undirected(), *others)}
        rest = [measure for name, measure in named.items() if name not in {known.name for known in measures}]
        return Scorecard(outcome, step, (*measures, *rest))

    def _of_train(self, step: int) -> Scores | None:
        recent = [scores for at, scores in self._scores if at >= 0.75 * step]
        return Scores.stack(recent) if recent else None

    def _train_comparisons(self, step: int) -> list[Comparison]:
        series = self._series
        if self._task is Task.ONLINE:
            return [self._reward_comparison()] if "reward" in series else []
        if (scores := self._of_train(step)) is not None and self._first_scores is not None:
            of_loss, *accuracies = self._of_scores(scores, "train")
            start = float(self._first_scores.losses.mean())
            return [replace(of_loss, measure=replace(of_loss.measure, start=start)), *accuracies]
        if NOT_BLANK in series and (sounds := series[NOT_BLANK].change(NOT_BLANK, is_share=True)).end < 0.001:
            # A CTC loss falls a long way by predicting silence.
            return [Comparison(replace(sounds, noise=None), 0, 0, 0)]
        comparisons = []
        if self._task in PREFERENCE and (name := next(filter(series.__contains__, _PAIR_ACCURACY), None)):
            comparisons.append(_against_a_coin(series[name].level("train accuracy", is_share=True)))
        if "loss" in series:
            loss = series["loss"].change(TRAIN_LOSS)
            if self._has_baseline(loss):
                loss = replace(loss, noise=series["loss"].level(TRAIN_LOSS).noise)
            comparisons.append(self._loss_comparison(loss, can_fail=self.must_fall))
        return comparisons

    def _of_scores(self, scores: Scores, prefix: str) -> list[Comparison]:
        loss, *accuracies = score_comparisons(scores, prefix, is_multi_label=self.is_multi_label)
        if self.has_stock_loss:
            return [loss, *accuracies]
        # A loss of the user's own that falls may read the logits or the labels in another way.
        own = self._series["loss"].change(TRAIN_LOSS) if "loss" in self._series else None
        has_fallen = own is not None and own.start is not None and own.end < own.start - abs(own.start) / 4
        plain = replace(loss.measure, name=f"{prefix} plain loss")
        return [replace(loss, measure=plain, can_fail=loss.can_fail and not has_fallen), *accuracies]

    def _has_baseline(self, loss: Measure) -> bool:
        """Whether this loss is judged against guessing, and not against its start."""
        if self.guessing_answers:
            # Until the loss is near that level, the model is still learning what an answer looks like.
            return loss.end < 1.5 * self.guessing_answers
        return self.guessing is not None and self._task in (Task.CLASSES, Task.TAGS)

    def _loss_comparison(self, loss: Measure, *, can_fail: bool) -> Comparison:
        if self._has_baseline(loss):
            baseline = self.guessing_answers or self.guessing
            # The loss in a log may be on another scale.
            has_fallen = not self.guessing_answers and loss.end < 0.75 * (loss.start or 0)
            can_fail = bool(self.guessing_answers) or (can_fail and not has_fallen)
            return below_baseline(replace(loss, baseline=baseline, baseline_name="guessing"), can_fail=can_fail)
        if self.guessing is None:
            return fall_of(loss, can_fail=can_fail)
        loss = replace(loss, baseline=self.guessing, baseline_name="guessing")
        fall = fall_of(loss, can_fail=can_fail)
        # A model that is unsure of everything scores better than one that was confident and wrong.
        is_guessing = loss.end > 0.9 * self.guessing or self.guessing_answers is not None
        return replace(fall, useful=math.inf) if is_guessing and fall.is_better else fall

    def _reward_comparison(self) -> Comparison:
        reward = self._series["reward"].change("reward")
        assert reward.start is not None
        spread = self._series["reward_std"].change("").start if "reward_std" in self._series else None
        scale = spread or abs(reward.start)
        return Comparison(reward, reward.end - reward.start, 0.02 * scale, 0.1 * scale, self.must_fall)

    def _eval_comparisons(self, key: str, eval_set: _EvalSet, step: int) -> list[Comparison]:
        first, latest, prefix = eval_set.first, eval_set.latest, key.removesuffix("_loss").replace("_", " ", 1)
        start = first.loss if first.step < latest.step else None
        loss = Measure(f"{prefix} loss", latest.loss, start)
        names = (key.removesuffix("loss") + name for name in _PAIR_ACCURACY)
        accuracy = next((latest.metrics[name] for name in names if name in latest.metrics), None)
        if eval_set.scores is not None:
            comparisons = self._of_scores(eval_set.scores, prefix)
            if self.has_stock_loss:
                logged = replace(comparisons[0].measure, start=start, end=latest.loss)
                comparisons[0] = replace(comparisons[0], measure=logged)
        elif self._task in PREFERENCE and accuracy is not None and latest.rows:
            share = Measure(f"{prefix} accuracy", accuracy, noise=0.5 / math.sqrt(latest.rows), is_share=True)
            comparisons = [_against_a_coin(share)]
        elif self._task is not Task.ONLINE and (start is not None or self._has_baseline(loss)):
            comparisons = [self._loss_comparison(loss, can_fail=False)]
        else:
            comparisons = []
        # An early evaluation does not show what the model is now, unless that was a gain already.
        return comparisons if _is_recent(eval_set, step) or any(found.is_better for found in comparisons) else []

    def _undirected(self) -> list[Measure]:
        """What the outcome does not rest on."""
        series, measures = self._series, []
        for name, eval_set in self._eval_sets.items():
            first, latest = eval_set.first, eval_set.latest
            starts = {name: first.loss, **first.metrics} if first.step < latest.step else {}
            # TRL logs a dozen metrics of its own.
            metrics = {} if self._task in (*PREFERENCE, Task.ONLINE) else latest.metrics
            for key, value in [(name, latest.loss), *metrics.items()][: 1 + _METRICS_SHOWN]:
                measures.append(Measure(key.replace("_", " "), value, starts.get(key)))
        if "loss" in series and self._task is not Task.ONLINE:
            measures.append(series["loss"].change(TRAIN_LOSS))
            if series["loss"].count >= _MIN_STEPS:
                measures.append(Measure(PEAK_LOSS, series["loss"].peak, None, series["loss"].first, "first step"))
        for key in series:
            if key in _FOLLOWED:
                name, is_share = _FOLLOWED[key]
                measures.append(series[key].change(name, is_share=is_share))
            elif function := _ONE_REWARD.fullmatch(key):
                measures.append(series[key].change(REWARD_OF + function[1]))
        return measures


def _against_a_coin(accuracy: Measure) -> Comparison:
    return above_baseline(replace(accuracy, baseline=0.5, baseline_name="a coin"))


def _is_recent(eval_set: _EvalSet, step: int) -> bool:
    return eval_set.latest.step >= 0.75 * step
