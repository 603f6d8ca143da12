"""A policy that becomes worse than it started, and a reference, a teacher or a reward model that does not fit it."""

import math

from trainguard.checks.preference.facts import (
    WINDOW,
    ChosenFacts,
    OtherInputFacts,
    OtherModeFacts,
    OtherWeightFacts,
    PolicyFacts,
    PolicyState,
    ReferenceFacts,
)
from trainguard.core.facts.checkpoints import Role
from trainguard.core.needs import Need, need
from trainguard.core.registry import Problem, check
from trainguard.core.wording import counted, listed
from trainguard.findings import TOO_FEW_STEPS, Edit, Severity

# Nats a token, and the factor on the loss, by which the chosen answers must both have fallen.
_FALL, _FALL_WITHOUT_REFERENCE, _FACTOR = 1.5, 3.0, 2.0
_FAR_DIVERGENCE, _EXPLODED_DIVERGENCE = 2.0, 10.0
# The mean length of completions that are the EOS token alone.
_EMPTY = 1.2
# The highest of the usual learning rates.
_RATE, _ADAPTER_RATE = 1e-6, 1e-5
_ENOUGH_STEPS = need(f"{WINDOW} steps", lambda facts: facts.steps >= WINDOW, TOO_FEW_STEPS)
_ENOUGH_ROUNDS = need(f"{2 * WINDOW} rounds", lambda facts: facts.rounds >= 2 * WINDOW, TOO_FEW_STEPS)

# Each is a pair: the bound where the weights are known to differ, and the bound where they are not.
_LIKELIHOOD_SHARES = (0.02, 0.1)
_DIVERGENCES = (0.005, 0.05)
_MIN_NATS = 0.5
_COMPARABLE = Need("two passes without noise", lambda facts: facts.noise)


def _remedy(facts: ChosenFacts | PolicyFacts, other_cause: str, other_fix: str) -> tuple[str, str, list[Edit]]:
    """The cause, the fix and its edit: learning_rate if that is high, and else the other cause."""
    usual = _ADAPTER_RATE if facts.has_adapter else _RATE
    if facts.learning_rate <= 5 * usual:
        return other_cause, other_fix, []
    edit, trained = Edit("learning_rate", usual), "an adapter" if facts.has_adapter else "all weights"
    cause = f"learning_rate={facts.learning_rate:g} is {facts.learning_rate / usual:,.0f} times what is usual"
    return f"{cause} for this objective on {trained}", f"set {edit}", [edit]


@check("chosen-likelihood-collapsed", Severity.WARNING, needs=[_ENOUGH_STEPS])
def chosen_likelihood_collapsed(facts: ChosenFacts) -> Problem | None:
    """The chosen answers have become far less likely than they were, so the model is unlearning good answers too.

    A preference loss sees only the margin, and a mild fall is normal. It is a warning when, over 10 steps, their loss
    is twice the reference's and 1.5 nats a token above it. With no reference the first steps are the baseline, and the
    bound is 3 nats, because those were other rows. On distilgpt2, DPO at rates of 1e-6 and 5e-6 never raised that loss
    by 1%, and at 1e-3 it doubled it within 10 steps.
    """
    least = _FALL if facts.has_reference else _FALL_WITHOUT_REFERENCE
    if facts.loss < max(facts.loss_at_start + least, _FACTOR * facts.loss_at_start):
        return None
    cause, fix, edits = _remedy(
        facts,
        "the margin grows by pushing both answers down, as it does when they are alike or beta is small",
        "raise beta, add a supervised loss on the chosen answers, or keep an earlier checkpoint",
    )
    return Problem(
        "the likelihood of the chosen answers has collapsed",
        cause,
        fix,
        evidence=f"their loss is {facts.loss:.2f} a token over the last {WINDOW} steps, "
        f"against {facts.loss_at_start:.2f} {'under the reference' if facts.has_reference else 'at the start'}",
        edits=edits,
    )


@check(
    "policy-degenerated",
    Severity.WARNING,
    explains=["completions-identical", "rewards-flat", "completions-cut-off"],
    needs=[_ENOUGH_ROUNDS],
)
def policy_degenerated(facts: PolicyFacts) -> Problem | None:
    """An RL policy has broken down: it has run away from its reference, lost its reward, or stopped answering.

    It is judged on the means of the last 10 rounds of generation. Any of these is enough:

    - a KL divergence over 10 a token;
    - completions that have shrunk to the EOS token alone;
    - on shuffled prompts, a reward that has fallen by 6 standard errors, by half its spread, and by three quarters of
      all it had gained.

    A policy that learns also grows certain, and changes its length. So these count only if the reward has not risen:

    - a KL divergence over 2 a token;
    - an entropy that has fallen to a tenth, or has tripled and risen by a nat;
    - completions that used to end, and now run to the limit.
    """
    if not (symptom := _breakdown(facts) or _fruitless_change(facts)):
        return None
    cause, fix, edits = _remedy(
        facts,
        f"the reward favors such completions, or beta={facts.beta:g} does too little to hold the policy back",
        "read the latest completions and their rewards, then restart from an earlier checkpoint with a higher beta",
    )
    if facts.latest.length < _EMPTY and _is_above(facts.latest, facts.start, 2):
        cause, edits = "the reward pays more for an empty completion than for an answer", []
        fix = "give an empty completion the lowest reward, and lower the weight of any penalty on length"
    return Problem(
        f"the policy has degenerated: {symptom}",
        cause,
        fix,
        evidence=f"the mean reward was {facts.first.reward:.3g} in the first {WINDOW} rounds, "
        f"and is {facts.latest.reward:.3g} in the last",
        edits=edits,
    )


def _is_above(high: PolicyState, low: PolicyState, errors: float) -> bool:
    return high.reward - low.reward > errors * math.hypot(high.reward_error, low.reward_error)


def _breakdown(facts: PolicyFacts) -> str:
    start, best, latest = facts.start, facts.best, facts.latest
    if latest.divergence > _EXPLODED_DIVERGENCE:
        return f"its KL divergence from the reference is {latest.divergence:.3g} a token"
    if latest.length < _EMPTY and start.length > 4:
        return f"its completions are empty, and had {start.length:.0f} tokens at the start"
    fall = best.reward - latest.reward
    is_large = fall > max(best.reward_spread / 2, 0.75 * (best.reward - facts.first.reward))
    if facts.is_shuffled and is_large and _is_above(best, latest, 6):
        return f"its reward has fallen from {best.reward:.3g} to {latest.reward:.3g}"
    return ""


def _fruitless_change(facts: PolicyFacts) -> str:
    start, latest = facts.start, facts.latest
    # A task may be learned within the first window, so the very first round counts too.
    if _is_above(latest, facts.first, 2) or latest.reward > start.reward + start.reward_spread / 2:
        return ""
    if latest.divergence > _FAR_DIVERGENCE:
        return f"its KL divergence from the reference is {latest.divergence:.3g} a token, for no gain in reward"
    has_frozen = latest.entropy < start.entropy / 10
    if has_frozen or latest.entropy > max(3 * start.entropy, start.entropy + 1):
        return f"its entropy has gone from {start.entropy:.2g} to {latest.entropy:.2g}, for no gain in reward"
    if latest.cut_off >= 0.9 and start.cut_off <= 0.5:
        return "its completions no longer end, for no gain in reward"
    return ""


@check("other-model-unusable", Severity.ERROR, explains=["non-finite-loss", "reward-always-none"])
def other_model_unusable(facts: OtherWeightFacts) -> Problem | None:
    """A reference, a teacher or a reward model has weights that are NaN or infinite, or that hold no data.

    Weights are swept for 0.2 seconds at most, the smallest first. Those that accelerate has offloaded are fine.
    """
    if facts.on_meta:
        return Problem(
            f"{facts.role.value} has weights on the meta device, which holds no values",
            "it was built without memory, and these weights were never loaded",
            "load it with from_pretrained, outside any meta or init_empty_weights context",
            evidence=f"{counted(len(facts.on_meta), 'tensor')}: {listed(facts.on_meta)}",
        )
    if facts.non_finite:
        return Problem(
            f"{facts.role.value} has NaN or infinite weights",
            "it comes from a run that diverged, or it overflowed in a cast to float16",
            "load an earlier checkpoint of it, in bfloat16 or float32",
            evidence=f"{counted(len(facts.non_finite), 'tensor')}: {listed(facts.non_finite)}",
        )
    return None


@check("other-model-overrun", Severity.ERROR)
def other_model_overrun(facts: OtherInputFacts) -> Problem | None:
    """A token id or a row's length is too large for a reference, a teacher or a reward model.

    On CUDA that is a device-side assert. The batch is read as it enters that model, so the error is certain.
    """
    model, role = facts.model, facts.role.value
    if model.input_size is not None and facts.highest_id >= model.input_size and not model.is_multimodal:
        size = max(facts.tokenizer_size or 0, facts.highest_id + 1)
        return Problem(
            f"token id {facts.highest_id} is outside the embedding table of {role}, of {model.input_size:,} rows",
            "tokens were added and this model was not resized, or it was made for another tokenizer",
            f"give it its own tokenizer; if tokens were added, call resize_token_embeddings({size}) on it too",
        )
    if model.position_limit is None or facts.longest <= model.position_limit:
        return None
    edits = []
    if facts.length_setting == "max_completion_length":
        fix = f"lower max_completion_length by {facts.longest - model.position_limit} or more, or shorten the prompts"
    else:
        edits = [Edit(facts.length_setting, model.position_limit)]
        fix = f"set {edits[0]}, which cuts the longer rows"
    return Problem(
        f"a row has {facts.longest:,} tokens, and {role} has only {model.position_limit:,} positions",
        f"{model.name} looks positions up in a learned table, and a longer row indexes past its end",
        f"use a model with a longer context, or {fix}",
        edits=edits,
    )


@check("other-model-drops-out", Severity.WARNING)
def other_model_drops_out(facts: OtherModeFacts) -> Problem | None:
    """A reference, a teacher or a reward model runs in training mode with dropout, so its outputs are noisy.

    It is read after the first step's passes. Training mode without any dropout is fine.
    """
    if not facts.dropping:
        return None
    what = {Role.REWARD: "score", Role.TEACHER: "target"}.get(facts.role, "likelihood")
    return Problem(
        f"{facts.role.value} runs with dropout, so the same text gets another {what} each time",
        "it is in training mode, as after training or when built from a config, and the trainer leaves it so",
        f"call trainer.{facts.name}.eval() before training",
        evidence=f"dropout is on in {listed(facts.dropping)}",
    )


@check("reference-not-the-start", Severity.WARNING, needs=[_COMPARABLE], explains=["chosen-likelihood-collapsed"])
def reference_not_the_start(facts: ReferenceFacts) -> Problem | None:
    """Before any update, the policy already differs from its reference model.

    At step 1 the two should agree but for rounding, which stays under 1% in bfloat16. It is a warning when the answers'
    log-likelihoods differ by 10% and half a nat, or in RL when the KL divergence is 0.05 a token. Where a sample of
    their weights differs too, 2% or 0.005 is enough. A run that is resumed or continued is not judged.
    """
    bound = 0 if facts.weights_differ else 1
    if facts.likelihoods is not None:
        own, reference = facts.likelihoods
        is_apart = abs(own - reference) > max(_MIN_NATS, _LIKELIHOOD_SHARES[bound] * abs(own))
        evidence = f"the first answers' log-likelihood is {reference:.1f} under it, and {own:.1f} under the policy"
    else:
        is_apart = (facts.divergence or 0) > _DIVERGENCES[bound]
        evidence = f"their KL divergence is {facts.divergence:.2g} a token"
    if not is_apart:
        return None
    cause, fix = _why_apart(facts)
    return Problem("the reference model is not the model that the policy starts from", cause, fix, evidence=evidence)


def _why_apart(facts: ReferenceFacts) -> tuple[str, str]:
    if facts.is_precomputed and not facts.weights_differ:
        return (
            "the reference's log-probabilities were computed beforehand, for another model or other rows",
            "remove their columns and any cached copy of the dataset, so that they are computed again",
        )
    if facts.is_adapter_turned_off:
        return (
            "the reference is the base with the adapter turned off, and this adapter does not start at zero",
            "merge the adapter with merge_and_unload(), save the result and load it as the base, "
            "so that a new adapter with the default initialization is saved against it",
        )
    return (
        "ref_model comes from another checkpoint, or the trainer loaded it by name and the policy was changed since",
        "save the policy as it is now, and load both the policy and the reference from that folder",
    )
