"""What the loss teaches, by the gradient on the logits; and a loss that misreads its input or has the wrong weight."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from trainguard.checks.loss.facts import NO_ID, AccumulationFacts, LogitGradient, LogitGradientFacts, ids_ahead
from trainguard.core.excerpts import token_name
from trainguard.core.facts.base import IGNORE_INDEX, Array, Task
from trainguard.core.facts.rows import stop_ids_of
from trainguard.core.privacy import private
from trainguard.core.registry import NotApplicable, Problem, check
from trainguard.core.wording import counted, listed, of_all
from trainguard.findings import Edit, Severity

# Fewer positions can fit a pattern by chance.
_MIN_POSITIONS = 12
_MIN_TARGETS = 6
_MIN_SHARE = 0.95
_WRONG_OFFSETS = {
    0: "to copy its own token",
    -1: "to copy the token before it",
    2: "the token two ahead, and not the next one",
    3: "the token three ahead, and not the next one",
}


def _flatten(arrays: Iterable[Array]) -> Array:
    """One flat array of all their values. It is empty if there are none."""
    return np.concatenate([np.zeros(0, bool), *map(np.ravel, arrays)])


def _predicts_next(gradient: LogitGradient, task: Task) -> bool:
    return gradient.ids is not None and task not in (Task.MASKED, Task.SEQ2SEQ)


def _plain_cross_entropy(facts: LogitGradientFacts) -> str:
    """The right loss for this model, ready to paste."""
    if not any(_predicts_next(gradient, facts.task) for gradient in facts.gradients):
        return "cross_entropy(logits.reshape(-1, logits.size(-1)), labels.reshape(-1))"
    return (
        "cross_entropy(logits[:, :-1].reshape(-1, logits.size(-1)), labels[:, 1:].reshape(-1)); "
        "leave out both slices if the labels are shifted already"
    )


def _with_labels(facts: LogitGradientFacts) -> list[LogitGradient]:
    gradients = [gradient for gradient in facts.gradients if gradient.has_labels]
    if not gradients:
        raise NotApplicable
    return gradients


@check("loss-ignores-mask", Severity.WARNING, explains=["loss-skips-targets"])
def loss_ignores_mask(facts: LogitGradientFacts) -> Problem | None:
    """The loss trains positions that the labels mask with -100, or that are padding, as strongly as the real targets.

    A warning when 95% of 12 or more such positions get the gradient of a cross-entropy. A prompt that is trained at a
    lower weight is fine, and so is distillation or a penalty at every position.
    """
    gradients = [gradient for gradient in facts.gradients if gradient.has_labels or gradient.has_attention_mask]
    if not gradients or not facts.model.unknown_loss:
        raise NotApplicable
    is_text = _flatten(~gradient.padding & _has_target_token(gradient, facts.task) for gradient in gradients)
    is_masked = _flatten((gradient.labels == IGNORE_INDEX) & gradient.has_labels for gradient in gradients)
    is_padding = _flatten(gradient.padding & (ids_ahead(gradient.padding, 1) == 1) for gradient in gradients)
    is_trained = _flatten(_is_trained_as_a_target(gradient, facts.task) for gradient in gradients)
    weight = _flatten(gradient.weight / _usual_weight(gradient) for gradient in gradients)
    for name, chosen in (("masked", is_text & is_masked), ("padding", is_padding)):
        trained, weights = int((chosen & is_trained).sum()), weight[chosen & np.isfinite(weight)]
        is_most = trained >= max(_MIN_POSITIONS, _MIN_SHARE * chosen.sum(), 0.05 * is_trained.sum())
        if not is_most or not len(weights) or np.median(weights) < 0.9:
            continue
        evidence = f"{of_all(trained, int(chosen.sum()), f'{name} position')} get the gradient of a full target"
        if name == "padding":
            return Problem(
                "the loss is trained on padding",
                "its targets hold a real id at padded positions, as they do when they are taken from input_ids",
                "set the targets to -100 where attention_mask is 0, and keep ignore_index=-100",
                evidence,
            )
        return Problem(
            "the loss ignores the mask, and trains positions whose label is -100",
            "its targets are taken from input_ids, or each -100 is replaced by a real id",
            "take the targets from labels, with ignore_index=-100",
            evidence,
        )
    return None


def _has_target_token(gradient: LogitGradient, task: Task) -> Array:
    """The last token of a row has no next one to be taught."""
    if _predicts_next(gradient, task):
        return np.asarray(ids_ahead(gradient.padding, 1) == 0)
    return np.ones(gradient.has_grad.shape, bool)


def _is_trained_as_a_target(gradient: LogitGradient, task: Task) -> Array:
    if _predicts_next(gradient, task):
        return np.asarray((gradient.raised_id == gradient.tokens_ahead(1)) | _raises_one_filler(gradient))
    return np.asarray((gradient.raised_id != NO_ID) & gradient.has_even_weight)


def _raises_one_filler(gradient: LogitGradient) -> Array:
    """Where each -100 was replaced by one id, all masked positions are pulled toward that."""
    is_masked = (gradient.labels == IGNORE_INDEX) & (gradient.raised_id != NO_ID)
    has_filler = gradient.has_even_weight and len(np.unique(gradient.raised_id[is_masked])) == 1
    return np.asarray(is_masked & has_filler)


def _usual_weight(gradient: LogitGradient) -> float:
    """That of the real targets, or of the text where none of those is trained."""
    for chosen in (gradient.is_target, ~gradient.padding):
        if len(weights := gradient.weight[chosen & np.isfinite(gradient.weight)]):
            return float(np.median(weights))
    return np.nan


@check("loss-skips-targets", Severity.WARNING)
def loss_skips_targets(facts: LogitGradientFacts) -> Problem | None:
    """One kind of labeled target never gets a gradient, while 95% of the others do.

    The kinds are: a class, the stop token, the first or last token of each answer, and the same rows of every batch.
    A loss that picks its hardest targets, or that is content with a margin, skips no such kind and passes.
    """
    gradients = [gradient for gradient in _with_labels(facts) if gradient.has_grad.any()]
    has_target, has_grad = (
        _flatten(gradient.is_target for gradient in gradients),
        _flatten(gradient.has_grad for gradient in gradients),
    )
    if has_grad[has_target].all():
        return None

    def count_if_skipped(kind: Array, least: int = _MIN_TARGETS) -> int:
        skipped, others = has_grad[has_target & kind], has_grad[has_target & ~kind]
        is_skipped = len(skipped) >= least and not skipped.any() and len(others) and others.mean() >= _MIN_SHARE
        return len(skipped) if is_skipped else 0

    def problem(what: str, count: int, cause: str, fix: str) -> Problem:
        return Problem(f"the loss never teaches {what}", cause, fix, f"{counted(count, 'such target')} had no gradient")

    labels = _flatten(gradient.labels for gradient in gradients)
    if facts.task in (Task.CLASSES, Task.TAGS):
        for label in np.unique(labels[has_target & ~has_grad]):
            # Some taggers give padding and special tokens a class of their own, and ignore it.
            least = 0.3 * has_target.sum() if facts.task is Task.TAGS else 0
            if count := count_if_skipped(labels == label, max(_MIN_TARGETS, int(least))):
                cause = f"ignore_index is {label}, or that class has a weight of 0"
                return problem(
                    f"class {label}", count, cause, "keep ignore_index=-100, and give each class a weight above 0"
                )
    else:
        for token in sorted(stop_ids_of(facts.model, facts.tokenizer)):
            if count := count_if_skipped(labels == token):
                cause = "it leaves out the pad token by its id, and that is the stop token too"
                fix = "use ignore_index=-100, and mask padding in the labels by position"
                return problem(f"the stop token {token_name(facts.tokenizer, token)}", count, cause, fix)
        for edge, offset in (("first", -1), ("last", 1)):
            is_edge = _flatten(ids_ahead(gradient.is_target, offset) != 1 for gradient in gradients)
            if count := count_if_skipped(is_edge):
                cause = "its mask or its slice is off by one position from its targets"
                return problem(
                    f"the {edge} token of an answer", count, cause, "shift the mask exactly as the labels are shifted"
                )
    return _skipped_rows(facts, gradients)


def _skipped_rows(facts: LogitGradientFacts, gradients: Sequence[LogitGradient]) -> Problem | None:
    if facts.task is Task.OTHER:  # each row may be meant for a head of its own
        return None
    patterns = Counter(
        tuple(gradient.has_grad.sum(axis=1) > 0) for gradient in gradients if gradient.is_target.any(axis=1).all()
    )
    if not patterns:
        return None
    ((pattern, batches),) = patterns.most_common(1)
    others = [other for other in patterns if other != pattern and len(other) == len(pattern)]
    # A loss that picks the hardest rows could pick the same ones by chance.
    if all(pattern) or others or len(pattern) ** (batches - 1) < 1000:
        return None
    return Problem(
        f"the loss teaches only {sum(pattern)} of the {len(pattern)} rows in each batch",
        "it indexes or slices the batch dimension, or returns from inside a loop over the rows",
        "compute the loss over all rows of the logits and the labels",
        evidence=f"only batch row {listed(np.flatnonzero(pattern))} had a gradient, in {counted(batches, 'batch')}",
    )


def _times_raised(gradients: Sequence[LogitGradient], offset: int) -> tuple[int, int]:
    """How often the token at this offset is taught, and how often that could be told from teaching the next token."""
    matches = chances = 0
    for gradient in gradients:
        token, following = gradient.tokens_ahead(offset), gradient.tokens_ahead(1)
        # Ascent from the next token raises whichever token the model likes best, and that may be its own.
        can_tell = (
            (gradient.raised_id != NO_ID)
            & (gradient.lowered_id != following)
            & (token != IGNORE_INDEX)
            & (token != following)
        )
        matches += int((can_tell & (gradient.raised_id == token)).sum())
        chances += int(can_tell.sum())
    return matches, chances


@check(
    "loss-teaches-wrong-position",
    Severity.ERROR,
    explains=["loss-ignores-mask", "loss-skips-targets", "loss-teaches-other-targets", "loss-climbs"],
)
def loss_teaches_wrong_position(facts: LogitGradientFacts) -> Problem | None:
    """The loss shifts the labels wrongly, so a position is taught another token than the next one.

    The gradient on the logits says which token each position is pulled toward. It is an error when 95% of 12 or more
    positions are taught their own token, the one before it, or one two or three ahead. Where the model is not known to
    make one plain pass, as an autoencoder or a multi-token head does not, it is a warning. Distillation pulls toward no
    single token, and unlearning pushes away from one, so both pass.
    """
    gradients = [gradient for gradient in facts.gradients if gradient.ids is not None and gradient.has_grad.any()]
    if not gradients:
        raise NotApplicable
    is_plain = all(gradient.is_plain_pass for gradient in gradients)
    for offset, what in _WRONG_OFFSETS.items():
        matches, chances = _times_raised(gradients, offset)
        if matches < max(_MIN_POSITIONS, _MIN_SHARE * chances):
            continue
        # Moving its labels by one is a known way to train an encoder, and noise may be added after the lookup.
        if facts.task is Task.MASKED and (offset or not is_plain):
            return None
        is_certain = (
            is_plain and facts.task not in (Task.OTHER, Task.MASKED) and (offset <= 0 or facts.has_stock_forward)
        )
        return Problem(
            f"the loss teaches each position {what}",
            *_why_misplaced(facts.task, offset),
            evidence=f"the gradient on the logits says so at {of_all(matches, chances, 'position')}",
            severity=None if is_certain else Severity.WARNING,
        )
    return None


def _why_misplaced(task: Task, offset: int) -> tuple[str, str]:
    """The cause and the fix."""
    if task is Task.MASKED:
        return (
            "the tokens that are trained are not hidden from the model",
            "replace them by the mask token in input_ids, as DataCollatorForLanguageModeling(tokenizer, mlm=True) does",
        )
    if task is Task.SEQ2SEQ:
        if offset > 0:
            return (
                "the decoder's input is shifted already, and the loss shifts again",
                "compare logits with labels as they are",
            )
        return (
            "the decoder is given the labels as they are, or the loss shifts them back",
            "let the model build decoder_input_ids from the labels, and compare logits with labels as they are",
        )
    shift_once = "compare logits[:, :-1] with labels[:, 1:]"
    if offset > 0:
        return (
            "the labels are shifted more than once: in the data or the collator, and again in the loss",
            f"shift once: keep labels[i] equal to input_ids[i], and {shift_once}",
        )
    return "nothing shifts the labels" if offset == 0 else "the loss shifts the labels the wrong way", shift_once


@check(
    "loss-teaches-other-targets",
    Severity.WARNING,
    explains=["loss-skips-targets", "loss-ignores-mask", "loss-teaches-away-from-labels"],
)
def loss_teaches_other_targets(facts: LogitGradientFacts) -> Problem | None:
    """The loss trains rows or positions on other labels than their own.

    It is judged where the loss is a plain cross-entropy. A warning when a third of 12 or more targets are not their own
    label, and they are the batch's labels in another order, or the classes are swapped one for one. Merged classes,
    pseudo-labels, mixup and ascent are fine.
    """
    gradients = [gradient for gradient in _with_labels(facts) if gradient.has_even_weight]
    if facts.task is Task.MASKED:  # see loss-teaches-wrong-position
        raise NotApplicable
    labels, raised = (
        _flatten(gradient.labels for gradient in gradients),
        _flatten(gradient.raised_id for gradient in gradients),
    )
    labels, raised = labels[raised != NO_ID], raised[raised != NO_ID]
    wrong = int((labels != raised).sum())
    if len(labels) < _MIN_POSITIONS or wrong < max(_MIN_TARGETS, len(labels) / 3):
        return None
    evidence = f"{of_all(wrong, len(labels), 'target')} are pulled toward something other than their label"
    swaps = set(zip(labels.tolist(), raised.tolist(), strict=True))
    is_one_for_one = len(swaps) == len(set(labels.tolist())) == len(set(raised.tolist())) > 1
    # Labels that are numbered from 1, and moved into range by the loss, do not hold every class that is taught.
    if is_one_for_one and set(labels.tolist()) == set(raised.tolist()) and len(labels) >= 4 * len(swaps):
        pairs = listed(f"{label} as {other}" for label, other in sorted(swaps) if label != other)
        return Problem(
            f"the loss teaches the classes under each other's numbers: {private(pairs)}",
            "it flips or renumbers the labels, while evaluation and id2label use the original numbers",
            "give the loss the labels as they are; renumber them in the dataset if they need it",
            evidence,
        )
    if all(map(_raises_its_labels_somewhere, gradients)):
        return Problem(
            "the loss teaches the batch's labels at the wrong rows or positions",
            "the logits and the labels are flattened, transposed, sorted or sliced in different ways",
            f"reshape both alike, as in {_plain_cross_entropy(facts)}",
            evidence,
        )
    return None


def _raises_its_labels_somewhere(gradient: LogitGradient) -> bool:
    raised = Counter(gradient.raised_id[gradient.raised_id != NO_ID].tolist())
    labels = Counter(gradient.labels[gradient.is_target].tolist())
    # A shift loses a label at the edge of each row.
    lost = len(gradient.labels) if gradient.labels.shape[1] > 1 else 0
    return (raised & labels).total() >= 0.9 * max(raised.total(), labels.total() - lost)


@check(
    "loss-teaches-away-from-labels",
    Severity.WARNING,
    explains=["predictions-collapsed", "loss-climbs"],
    tasks=[Task.CLASSES, Task.TAGS],
)
def loss_teaches_away_from_labels(facts: LogitGradientFacts) -> Problem | None:
    """The loss makes each row's own class less likely, in a new head that has nothing to unlearn.

    A warning when that holds for 95% of 24 or more targets. A classifier that was trained before may be unlearning.
    """
    gradients = _with_labels(facts)
    has_target = _flatten(gradient.is_target & gradient.has_grad for gradient in gradients)
    lowered = int(_flatten(gradient.lowered_id == gradient.labels for gradient in gradients)[has_target].sum())
    if not facts.has_new_head or lowered < max(2 * _MIN_POSITIONS, _MIN_SHARE * has_target.sum()):
        return None
    return Problem(
        "the loss teaches the model to avoid each row's label",
        "its sign is reversed: it minimizes the label's log-probability, and not the negative of that",
        "negate the loss",
        evidence=f"the gradient lowers the labeled class for {of_all(lowered, int(has_target.sum()), 'target')}",
    )


@check("loss-ignores-scores", Severity.WARNING, explains=["predictions-collapsed"])
def loss_ignores_scores(facts: LogitGradientFacts) -> Problem | None:
    """A head with one output is taught the same thing for every row, whatever that row's label is.

    Predictions of shape [rows, 1] against labels of shape [rows] are broadcast, so that each is compared with all
    labels. A warning when the gradient follows the order of the predictions alone, in 12 pairs of rows or more where
    the labels should have reversed it.
    """
    if not facts.regression_gradients:
        raise NotApplicable
    reversals = 0
    for gradient in facts.regression_gradients:
        if not np.isfinite([gradient.predicted, gradient.labels, gradient.values]).all():
            continue
        by_prediction, by_error, by_gradient = (
            np.sign(np.subtract.outer(values, values))
            for values in (gradient.predicted, gradient.predicted - gradient.labels, gradient.values)
        )
        if (by_gradient * by_prediction < 0).any():
            return None
        reversals += int(((by_prediction > 0) & (by_gradient > 0) & (by_error < 0)).sum())
    if reversals < _MIN_POSITIONS:
        return None
    return Problem(
        "the loss does not teach each row its own label, so the model learns one value for all",
        "logits of shape [rows, 1] are broadcast against labels of shape [rows], or the labels are not used",
        "give both the same shape, as in loss(logits.squeeze(-1), labels)",
        evidence=f"the gradient ignored the labels in all {counted(reversals, 'pair')} of rows where they matter",
    )


@check(
    "loss-misreads-logits",
    Severity.WARNING,
    explains=["loss-ignores-mask", "loss-skips-targets", "loss-teaches-other-targets", "updates-vanish"],
)
def loss_misreads_logits(facts: LogitGradientFacts) -> Problem | None:
    """The loss gets probabilities for logits or the reverse, or takes its softmax along the wrong dimension.

    Autograd's record of the loss shows a softmax or sigmoid before a loss that applies its own, and `nll_loss` with no
    logarithm. The gradient of a softmax over the classes sums to 0 at each position, so one that is off by 5% was taken
    over rows or positions. Where the model is sure to within rounding, that sum is not judged.
    """
    graph = facts.graph
    if not facts.model.custom_loss:
        raise NotApplicable
    if graph.activation:
        return Problem(
            "the loss is given probabilities, and takes them for logits",
            f"the result of a {graph.activation} goes into {graph.activated_loss}, which applies its own, "
            "so the gradient is weakest where the model is most wrong",
            f"remove that {graph.activation}, and give the loss the logits",
        )
    if graph.nll_input:
        return Problem(
            f"nll_loss is given {graph.nll_input}, and takes them for log-probabilities",
            "no logarithm is taken, so this is not a cross-entropy, and it goes below 0",
            "use cross_entropy on the logits, or apply log_softmax(dim=-1) first",
        )
    # A span head and a listwise ranker take their softmax over positions or rows by design.
    gradients = [gradient for gradient in facts.gradients if gradient.has_labels]
    imbalance = _flatten(gradient.imbalance[np.isfinite(gradient.imbalance)] for gradient in gradients)
    if not graph.is_all_softmax or len(imbalance) < _MIN_TARGETS or (imbalance > 0.05).mean() < 0.25:
        return None
    return Problem(
        "the loss takes its softmax over rows or positions, and not over the classes",
        "the softmax has the wrong dim, or view() stands where the logits need transpose()",
        f"take it over dim=-1, or call {_plain_cross_entropy(facts)}",
        evidence=f"the gradient does not sum to 0 over the classes at "
        f"{of_all(int((imbalance > 0.05).sum()), len(imbalance), 'position')}",
    )


@check("loss-ignores-accumulation", Severity.WARNING)
def loss_ignores_accumulation(facts: AccumulationFacts) -> Problem | None:
    """A custom loss does not use `num_items_in_batch`, and Trainer assumes that it does.

    Trainer then skips its own division by the accumulation steps. The gradient shows how many times each micro-batch's
    mean loss counts in its step. It is a warning when each counts once, to within 15%, where together they should.
    """
    if not facts.weights or any(abs(weight - 1) > 0.15 for weight in facts.weights):
        return None
    fix = "divide the summed loss by num_items_in_batch"
    edits = []
    if facts.has_scaling_switch:
        edits = [Edit("loss_is_scaled_for_ga", False)]
    elif facts.loss_name != "compute_loss_func":
        edits = [Edit("model_accepts_loss_kwargs", False)]
    if edits:
        fix += f", or set trainer.{edits[0]}"
    return Problem(
        f"the loss and its gradients are {facts.micro_batches} times too large",
        f"{facts.loss_name} ignores num_items_in_batch, so {facts.micro_batches} accumulated means are added up",
        fix,
        edits=edits,
    )
