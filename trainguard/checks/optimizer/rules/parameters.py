"""Weights that will not be trained, or cannot be."""

import numpy as np

from trainguard.checks.optimizer.facts import GradientFacts
from trainguard.core import crashes
from trainguard.core.crashes import Crash
from trainguard.core.facts.training import ParameterFacts
from trainguard.core.needs import need
from trainguard.core.registry import NotApplicable, Problem, Skip, check
from trainguard.core.wording import NEARLY_ALL, counted, listed, of_all
from trainguard.findings import Edit, Severity

_NO_PROGRESS = ["no-learning-signal", "weights-get-no-gradient", "loss-detached", "loss-reaches-no-weight"]
_BFLOAT16_BITS = 8
_MAX_WEIGHT_DECAY = 20
_MIN_FLOAT16 = 6e-8
_READABLE_OPTIMIZER = need(
    "the optimizer",
    lambda facts: facts.outside_optimizer is not None,
    "the optimizer is not built yet, or may hold copies of the weights",
)


@check(
    "nothing-trainable",
    Severity.ERROR,
    explains=["head-frozen", "untrained-tokens-frozen", "optimizer-misses-weights", *_NO_PROGRESS],
    crashes=[
        *crashes.NO_GRADIENT,
        Crash(ValueError, r"torch\.optim\.", "empty parameter list"),
        Crash(RuntimeError, r"torch\.nn\.parallel\.", "requires a gradient"),
        Crash(Exception, r"deepspeed\.runtime\."),
    ],
)
def nothing_trainable(facts: ParameterFacts) -> Problem | None:
    """No parameter requires a gradient.

    SFTTrainer and GRPOTrainer run on regardless, with a normal-looking loss.
    """
    if facts.trainable:
        return None
    if facts.has_adapter:
        cause = "the adapter is frozen" + (
            ": it was loaded in inference mode" if facts.adapter_in_inference_mode else ""
        )
        fix = "load it with PeftModel.from_pretrained(model, path, is_trainable=True)"
    else:
        cause = "every weight is frozen, as it is after merge_and_unload() or requires_grad_(False)"
        fix = "call requires_grad_(True) on the part to train, or add an adapter"
    return Problem(
        "nothing is trainable", cause, fix, f"requires_grad is False on all {counted(facts.total, 'tensor')}"
    )


@check(
    "optimizer-misses-weights",
    Severity.ERROR,
    explains=["weights-not-updated", *_NO_PROGRESS],
    needs=[_READABLE_OPTIMIZER],
)
def optimizer_misses_weights(facts: ParameterFacts) -> Problem | None:
    """Trainable weights are not in the optimizer.

    An error for all of them. Leaving out only some can be a way to train a part, and is a warning. Under a third of
    them may be a part that is never used, so that is info until the first backward pass has reached them.
    """
    if not (missing := facts.outside_optimizer):
        return None
    everything = len(missing) == len(facts.trainable)
    matters = facts.outside_gets_gradient or 3 * len(missing) >= len(facts.trainable)
    return Problem(
        "the optimizer holds none of the trainable weights"
        if everything
        else f"the optimizer lacks {of_all(len(missing), len(facts.trainable), 'trainable tensor')}",
        "it was given other parameters, or made before get_peft_model or resize_token_embeddings added these",
        "create the optimizer last, or let Trainer do it; freeze any weight that is left out on purpose",
        evidence=f"missing: {listed(missing)}",
        severity=None if everything else Severity.WARNING if matters else Severity.INFO,
    )


@check("head-frozen", Severity.WARNING)
def head_frozen(facts: ParameterFacts) -> Problem | None:
    """A newly initialized classifier or score head is frozen, so it stays random and is not saved with the adapter.

    A head counts as new unless the checkpoint was saved from the same class, or its weights show that it was trained.
    """
    if not facts.frozen_new_head:
        return None
    cause, fix = "requires_grad is False on it", f"call model.{facts.frozen_new_head[0]}.requires_grad_(True)"
    edits = []
    if facts.has_adapter:
        edits = [Edit("modules_to_save", list(facts.frozen_new_head))]
        cause = "PEFT freezes all but the adapter, unless its config names the task or the head"
        fix = f'set {edits[0]} in LoraConfig, or the task_type (such as "SEQ_CLS")'
    return Problem(f"the new head is frozen: {listed(facts.frozen_new_head)}", cause, fix, edits=edits)


@check("weights-get-no-gradient", Severity.WARNING)
def weights_get_no_gradient(facts: GradientFacts) -> Problem | None:
    """Trainable weights are used by the forward pass of the first step, and get no gradient at all.

    A warning from a third of the trainable tensors; info below that, since many models compute a part that a task does
    not use. A module that is never called, or only under no_grad, is left out by design. A gradient of zero, as LoRA's
    A has at first, is a gradient.
    """
    if not (missing := facts.cut_off):
        return None
    cause, fix = (
        "the loss does not depend on them",
        "use them in the forward pass with no detach() or no_grad, or freeze them",
    )
    edits = []
    if facts.reentrant_checkpointing:
        edits = [Edit("gradient_checkpointing_kwargs", {"use_reentrant": False})]
        cause = "reentrant gradient checkpointing passes no gradient to a layer whose inputs require none"
        fix = f"set {edits[0]}"
    return Problem(
        f"{of_all(len(missing), len(facts.trainable), 'trainable tensor')} get no gradient",
        cause,
        fix,
        evidence=listed(missing),
        severity=None if 3 * len(missing) >= len(facts.trainable) else Severity.INFO,
        edits=edits,
    )


@check(
    "weights-on-meta",
    Severity.ERROR,
    crashes=[Crash(RuntimeError, r"torch\.|accelerate\.", "meta (tensor|device)|device meta")],
)
def weights_on_meta(facts: ParameterFacts) -> Problem | None:
    """Weights are on the meta device, where they have no values.

    Frozen weights that Accelerate loads for each forward pass are exempt.
    """
    if not facts.on_meta:
        return None
    return Problem(
        f"{of_all(len(facts.on_meta), facts.total, 'tensor')} are on the meta device",
        "device_map offloaded them for lack of memory, or the model was built empty and never loaded",
        "load the model with no offloading (device_map=None); quantize it or use an adapter if it does not fit",
        evidence=listed(facts.on_meta),
    )


@check(
    "model-split-under-ddp",
    Severity.ERROR,
    explains=["weights-on-meta"],
    crashes=[
        Crash(
            ValueError,
            r"accelerate\.|torch\.nn\.parallel\.",
            "device_map|multiple devices|device_ids|same type of devices",
        )
    ],
    assumes_library=True,
)
def model_split_under_ddp(facts: ParameterFacts) -> Problem | None:
    """`device_map` spreads the model over devices, in a run with several data-parallel processes."""
    if len(facts.devices) < 2 or facts.data_parallel_ranks < 2:
        return None
    return Problem(
        "the model is split over devices in a distributed run",
        f"device_map put it on {listed(facts.devices, 8)}, "
        f"and each of {facts.data_parallel_ranks} processes needs its own copy",
        'set device_map={"": accelerate.PartialState().local_process_index}, or launch a single process',
    )


@check("bf16-updates-lost", Severity.WARNING, explains=["updates-vanish"])
def bf16_updates_lost(facts: ParameterFacts) -> Problem | None:
    """Weights are trained in bfloat16 at a learning rate so low that most updates round away.

    Adam moves a weight by about the learning rate, and bfloat16 drops a change under half the gap to the next value.
    Judged on a sample of the weights. A warning when 90% cannot move; info from half, as is common at 2e-5.
    """
    sample, rate = facts.bfloat16_sample, facts.learning_rate
    if sample is None or not len(sample := np.abs(sample[sample != 0])):
        return None
    if not rate or facts.adam_epsilon is None:
        raise Skip("the size of this optimizer's updates is not known")
    half_gap = np.exp2(np.floor(np.log2(sample)) - _BFLOAT16_BITS)
    if (stuck := float((half_gap > rate).mean())) < 0.5:
        return None
    return Problem(
        f"about {stuck:.0%} of the bfloat16 weights cannot change at a learning rate of {rate:g}",
        "each update is smaller than bfloat16's spacing, and is rounded away",
        "load the model with dtype=torch.float32 and set bf16=True, or train a float32 adapter",
        evidence=(
            f"sampled from {counted(len(facts.bfloat16), 'tensor')}; the median weight needs {np.median(half_gap):.1e}"
        ),
        severity=None if stuck >= NEARLY_ALL else Severity.INFO,
    )


@check("weight-decay-erases-weights", Severity.WARNING, explains=["loss-climbs", "predictions-collapsed"])
def weight_decay_erases_weights(facts: ParameterFacts) -> Problem | None:
    """AdamW's weight decay is so strong that it shrinks the weights to nearly 0.

    Adam adds at most `learning_rate` to a weight in a step, and decay takes `learning_rate` times `weight_decay` of it.
    So no weight can stay above 1 / `weight_decay`. A warning above 20, which holds every weight under 0.05.
    """
    if facts.weight_decay <= _MAX_WEIGHT_DECAY or not facts.learning_rate:
        return None
    edit, decay = Edit("weight_decay", 0.01), facts.weight_decay * facts.learning_rate
    return Problem(
        f"weight_decay={facts.weight_decay:g} shrinks the weights faster than they can learn",
        "it is a factor, usually 0 to 0.1, and not a number of steps or a percentage",
        f"set {edit}",
        evidence=f"at the peak learning rate each step takes {decay:.2%} off every weight",
        edits=[edit],
    )


@check(
    "loss-scaler-on-bf16-weights",
    Severity.ERROR,
    explains=["bf16-updates-lost"],
    crashes=[Crash(RuntimeError, r"torch\.amp\.|torch\.cuda\.amp\.", "BFloat16")],
    assumes_library=True,
)
def loss_scaler_on_bf16_weights(facts: ParameterFacts) -> Problem | None:
    """`fp16=True` adds a loss scaler, and on CUDA that cannot unscale the gradients of bfloat16 weights.

    Where only some trainable weights are bfloat16, they may get no gradient, so it is info unless the scaler crashes.
    """
    if not facts.has_loss_scaler:
        raise NotApplicable
    if not facts.bfloat16:
        return None
    edits = [Edit("fp16", False), Edit("bf16", True)]
    return Problem(
        f"{of_all(len(facts.bfloat16), len(facts.trainable), 'trainable tensor')} are bfloat16, under a loss scaler",
        "the model was loaded in its checkpoint's bfloat16, and the scaler's CUDA kernel does not take that type",
        f"set {edits[0]} and {edits[1]}; on a GPU with no bfloat16, load the model with dtype=torch.float32",
        evidence=listed(facts.bfloat16),
        severity=None if len(facts.bfloat16) == len(facts.trainable) else Severity.INFO,
        edits=edits,
    )


@check(
    "fp16-weights",
    Severity.ERROR,
    explains=["non-finite-loss", "non-finite-gradients"],
    crashes=[Crash(ValueError, r"torch\.amp\.|torch\.cuda\.amp\.", "unscale FP16")],
    is_never_meant=True,
    assumes_library=True,
)
def fp16_weights(facts: ParameterFacts) -> Problem | None:
    """Trainable weights are float16, under Adam or a loss scaler.

    Adam's epsilon and squared gradients underflow to 0, so the first update divides by zero; a loss scaler refuses such
    weights. Fused Adam divides in float32 and only stores its state in float16, and gets a warning. Where only some
    weights are float16, it is info until the first backward pass has reached them.
    """
    underflows = facts.adam_epsilon is not None and facts.adam_epsilon < _MIN_FLOAT16
    if not facts.float16 or not (underflows or facts.has_loss_scaler):
        return None
    severity = Severity.WARNING if facts.adam_is_fused and not facts.has_loss_scaler else None
    return Problem(
        f"{of_all(len(facts.float16), len(facts.trainable), 'trainable tensor')} are float16",
        "the loss scaler cannot unscale float16 gradients"
        if facts.has_loss_scaler
        else "Adam's squared gradients underflow to 0 in float16, and dividing by them blows the weights up",
        "keep the trainable weights in float32 (dtype=torch.float32, no .half()) and set fp16=True or bf16=True",
        evidence=listed(facts.float16),
        severity=severity if facts.float16_is_updated else Severity.INFO,
    )
