"""A step that weighs its targets wrongly, and passes that differ from the same rows computed the plain way."""

import math

from trainguard.checks.gradient.facts import (
    Cause,
    GenerationForwardFacts,
    LookaheadFacts,
    Mismatch,
    PlainGradientFacts,
    ScoredPolicyFacts,
    StepWeightFacts,
)
from trainguard.core.registry import NotApplicable, Problem, check
from trainguard.findings import Edit, Severity

_HARMFUL = 0.02
_UNEVEN, _OFF_SCALE = 1.1, 1.25
_READS_AHEAD, _CAN_COPY = 0.02, 0.1
_UPGRADE = "upgrade transformers and TRL"
_NO_CHECKPOINTING = Edit("gradient_checkpointing", False)


def _evidence(mismatch: Mismatch, of_what: str) -> str:
    size = f"{mismatch.size:.0%}" if mismatch.size >= _HARMFUL else f"{mismatch.size:.1%}"
    return f"{of_what} by {size}, where rounding accounts for {mismatch.rounding:.1%}"


def _severity(mismatch: Mismatch) -> Severity:
    return Severity.WARNING if mismatch.size >= _HARMFUL else Severity.INFO


def _without_accumulation(step: StepWeightFacts) -> tuple[str, list[Edit]]:
    if step.accumulation_steps == 1:
        return _UPGRADE, []
    edits = [
        Edit("gradient_accumulation_steps", 1),
        Edit("per_device_train_batch_size", step.batch_size * step.accumulation_steps),
    ]
    return f"{_UPGRADE}; or set {edits[0]} and {edits[1]}, if that fits in memory", edits


@check(
    "gradient-scaled", Severity.INFO, explains=["targets-weighted-unevenly"], symptom_of=["loss-ignores-accumulation"]
)
def gradient_scaled(step: StepWeightFacts) -> Problem | None:
    """The weights of a step's targets do not add up to 1, so its gradient is a multiple of the right one.

    They are read from autograd during step 1, with no added pass. A loss that is one mean may be off by 20%. Any other
    may be scaled on purpose, and counts only if the factor is the number of accumulation steps or of ranks. It is info,
    since Adam absorbs a constant factor, and a warning under SGD, where it scales the learning rate.
    """
    if not 0 < step.total < math.inf:
        raise NotApplicable
    factor, is_large = max(step.total, 1 / step.total), step.total > 1
    if step.has_other_terms and not is_large:
        return None
    counts = {"micro-batches of gradient accumulation": step.accumulation_steps, "ranks": step.ranks}
    counts["micro-batches of gradient accumulation on all ranks"] = step.accumulation_steps * step.ranks
    fitting = (what for what, count in counts.items() if count > 1 and math.isclose(factor, count, rel_tol=0.1))
    cause = f"the summed loss is divided by another number than that of the step's {step.unit}s"
    fix, edits = _without_accumulation(step)
    if parts := next(fitting, ""):
        how = "added up, and not averaged" if is_large else "averaged twice"
        cause = f"the losses of the {counts[parts]} {parts} are {how}"
        if is_large and step.leaves_averaging_to_model:
            edits = [Edit("model_accepts_loss_kwargs", False)]
            fix = f"set trainer.{edits[0]}, so that Trainer averages them"
    elif not step.is_one_mean or factor < _OFF_SCALE:
        return None
    effect = "it scales each update" if step.optimizer_follows_scale else "Adam absorbs it, and max_grad_norm does not"
    return Problem(
        f"the gradient is {factor:.2g} times too {'large' if is_large else 'small'}",
        cause,
        fix,
        f"the weights of the step's {step.unit}s add up to {step.total:.2g}; {effect}",
        severity=Severity.WARNING if step.optimizer_follows_scale else None,
        edits=edits,
    )


@check("targets-weighted-unevenly", Severity.INFO, symptom_of=["loss-ignores-accumulation"])
def targets_weighted_unevenly(step: StepWeightFacts) -> Problem | None:
    """A target weighs more in one micro-batch than in another, so accumulation does not equal one large batch.

    It happens where each micro-batch is averaged by itself. Info from a difference of 10%: short rows count for more
    than long ones, and every target is still trained the right way.
    """
    if step.spread is None:
        raise NotApplicable
    if step.spread < _UNEVEN:
        return None
    fix, edits = _without_accumulation(step)
    parts = "under gradient accumulation, each micro-batch" if step.accumulation_steps > 1 else "each row"
    return Problem(
        f"some {step.unit}s of a step weigh {step.spread:.1f} times as much as others",
        f"{parts} is averaged by itself, whatever its number of {step.unit}s",
        fix,
        edits=edits,
    )


@check(
    "gradient-differs",
    Severity.WARNING,
    symptom_of=[
        "packed-examples-attend",
        "padding-trained",
        "attention-mask-not-causal",
        "model-sees-ahead",
        "labels-never-shifted",
        "labels-shifted-twice",
        "loss-teaches-wrong-position",
        "weights-get-no-gradient",
    ],
)
def gradient_differs(facts: PlainGradientFacts) -> Problem | None:
    """The trainer's gradient points another way than that of the same rows computed the plain way.

    The plain way is each example alone, unpadded and with no checkpointing; for a stock loss it is also plain
    cross-entropy on the logits. A difference counts from 3 times what rounding was measured to do. It is a warning from
    2%, info below that, and an error if the loss teaches each token to copy itself. Dropout, batch norm and auxiliary
    losses are switched off for the comparison. A loss of your own may weigh its rows as it likes, and compare them with
    each other. If it reads padding, as a penalty at every position does, that is info.
    """
    if (mismatch := facts.mismatch) is None:
        return None
    edits, severity = [], _severity(mismatch)
    match mismatch.cause:
        case Cause.CHECKPOINTING:
            edits = [_NO_CHECKPOINTING]
            cause = f"gradient checkpointing changes what {facts.model} computes, or cuts weights off from the loss"
            fix = f"set {edits[0]}, or {_UPGRADE}"
        case Cause.CHECKPOINTED_DROPOUT:
            edits = [_NO_CHECKPOINTING]
            cause = "gradient checkpointing draws other dropout masks for the backward pass than the forward pass had"
            fix = f"leave preserve_rng_state on in gradient_checkpointing_kwargs, or set {edits[0]}"
        case Cause.ACCUMULATION:
            edits = [Edit("gradient_accumulation_steps", 1)]
            cause = "under gradient accumulation, the gradient of a micro-batch is cleared or lost before the step"
            fix = f"remove any zero_grad() between micro-batches, or set {edits[0]} with a larger batch"
        case Cause.NO_SHIFT | Cause.SECOND_SHIFT:
            cause = "the loss shifts the labels once too often, so each position is taught the token after its target"
            if mismatch.cause is Cause.NO_SHIFT:
                cause = "the loss does not shift the labels, so each position is taught to copy its own token"
                severity = Severity.ERROR
            fix = f"{_UPGRADE}, or pass a compute_loss_func that takes the cross-entropy of the logits"
        case Cause.PACKING:
            edits = [Edit("packing", False), Edit("padding_free", False)]
            cause = "examples that are packed into one row attend to each other, or are taught each other's tokens"
            fix = f"give each example a row of its own: set {edits[0]} and {edits[1]}, or use a collator that pads"
        case Cause.LEFT_PADDING:
            edits = [Edit("padding_side", "right")]
            cause = f"padding on the left changes a row: {facts.model} counts it as positions, or attends to it"
            fix = f"set {edits[0]} on the tokenizer"
        case Cause.PADDING | Cause.OTHER_ROWS | Cause.LOST_ROW:
            edits = [Edit("per_device_train_batch_size", 1)]
            cause = "a row's padding changes its gradient: it is attended to, trained on, or pushes real tokens out"
            if mismatch.cause is Cause.OTHER_ROWS:
                cause = "a row's gradient depends on the other rows of its batch"
            elif mismatch.cause is Cause.LOST_ROW:
                cause = "the loss leaves out some rows of a batch"
            fix = f"set {edits[0]} and raise gradient_accumulation_steps to match, or {_UPGRADE}"
        case Cause.FUSED_LOSS:
            edits = [Edit("use_liger_kernel", False)] if facts.uses_liger else []
            cause = f"the fused loss is not the cross-entropy of the logits that {facts.model} gives"
            fix = f"set {edits[0]}" if edits else f"{_UPGRADE}, or pass a compute_loss_func that takes the logits"
        case _:
            cause = f"the loss of {facts.model} is not the cross-entropy of its logits: it masks or scales otherwise"
            fix = f"{_UPGRADE}, or pass a compute_loss_func that takes the cross-entropy of the logits"
    if mismatch.cause in (Cause.PADDING, Cause.LEFT_PADDING) and facts.convolves_positions:
        cause, severity = f"{facts.model} mixes neighboring positions by design, padding included", Severity.INFO
    elif mismatch.cause is Cause.PADDING and facts.is_own_loss:
        cause, severity = "your loss or your model reads padded positions too", Severity.INFO
        edits, fix = [], "leave them out by the attention_mask, unless that is meant"
    evidence = _evidence(mismatch, "they differ")
    message = "the gradient is not that of the same rows computed the plain way"
    return Problem(message, cause, fix, evidence, severity=severity, edits=edits)


@check(
    "logits-read-later-tokens",
    Severity.ERROR,
    explains=["gradient-differs", "training-differs-from-generation"],
    symptom_of=["model-sees-ahead"],
)
def logits_read_later_tokens(facts: LookaheadFacts) -> Problem | None:
    """A next-token model sees ahead: the logits of a prefix are not those of the whole row.

    One position's gradient on the later tokens is exactly 0 in a causal model, in any precision. It is a warning from
    2% of that on the tokens before. From 10% it is an error where the loss teaches the very token that the model can
    see, since it can then learn only to copy.
    """
    if facts.reach < _READS_AHEAD:
        return None
    return Problem(
        f"{facts.model} sees ahead to the tokens that it must predict, so it learns to copy them",
        "its attention runs both ways in training, or a layer mixes later positions into earlier ones",
        'upgrade transformers, or load the model with another attn_implementation, such as "eager"',
        f"a position's logits depend on later tokens {facts.reach:.0%} as much as on the tokens before it",
        severity=None if facts.teaches_next_input and facts.reach >= _CAN_COPY else Severity.WARNING,
    )


@check(
    "training-differs-from-generation", Severity.WARNING, explains=["gradient-differs"], symptom_of=["model-sees-ahead"]
)
def training_differs_from_generation(facts: GenerationForwardFacts) -> Problem | None:
    """The model computes other logits in training than in `generate()`, so what is trained is not what will run.

    Three tokens of a real row are decoded with the cache. The thresholds are those of `gradient-differs`.
    """
    if (mismatch := facts.mismatch) is None:
        return None
    edits = []
    match mismatch.cause:
        case Cause.CACHE:
            state = "off" if facts.cache_that_fits else "on"
            cause = f"with the cache {state}, as it is in this run, {facts.model} computes something else"
            fix = "upgrade transformers"
            if not facts.trainer_sets_cache:
                edits = [Edit("use_cache", facts.cache_that_fits)]
                fix += f", or set {edits[0]} and train without gradient checkpointing"
        case Cause.TRAINING_MODE:
            cause = f"{facts.model} computes something else in training mode than in eval mode, apart from dropout"
            fix = "upgrade transformers, or fix the code that depends on self.training"
        case Cause.DECODING:
            cause = f"{facts.model} computes something else when it decodes from the cache, token by token"
            fix = "upgrade transformers, or generate with use_cache=False"
        case _:
            cause = "generate() gives the model other positions or masks than training does, or it sees ahead"
            fix = "upgrade transformers, or compare the inputs of both calls"
    message = "the forward pass of training is not that of generation"
    evidence = _evidence(mismatch, "their logits differ")
    return Problem(message, cause, fix, evidence, severity=_severity(mismatch), edits=edits)


@check("scored-policy-differs", Severity.WARNING)
def scored_policy_differs(facts: ScoredPolicyFacts) -> Problem | None:
    """Online RL scores its completions under another policy than the one that sampled them.

    The trainer samples 8 tokens for a few prompts and scores them, and no reward is computed. The thresholds are those
    of `gradient-differs`. Top-k and top-p cuts are left out of the comparison.
    """
    if (mismatch := facts.mismatch) is None:
        return None
    edits, severity = [], _severity(mismatch)
    match mismatch.cause:
        case Cause.TEMPERATURE:
            edits, severity = [Edit("temperature", facts.scoring_temperature)], Severity.WARNING
            cause = (
                f"they are sampled at a temperature of {facts.sampling_temperature:.3g}, "
                f"and scored at {facts.scoring_temperature:.3g}"
            )
            fix = f"set {edits[0]} in the arguments, in generation_kwargs and in model.generation_config, or {_UPGRADE}"
        case Cause.LEFT_PADDING:
            cause = "the padding to the left of short prompts changes their scores: it is read, or counted as positions"
            fix = f"{_UPGRADE}, or use a model with rotary position embeddings"
        case Cause.CHECKPOINTING:
            edits = [_NO_CHECKPOINTING]
            cause, fix = "gradient checkpointing changes what generate() computes", f"set {edits[0]}, or {_UPGRADE}"
        case _:
            cause = (
                "the forward pass that scores them is not that of generate(): its head, its cache or its mode differs"
            )
            fix = _UPGRADE
    message = "completions are scored under another policy than the one that sampled them"
    evidence = _evidence(mismatch, "the log-probabilities differ")
    return Problem(message, cause, fix, evidence, severity=severity, edits=edits)
