"""Preference training and RL: a reference, a teacher or a reward model that cannot do its part."""

from __future__ import annotations

from trainguard.checks.support.needs import Need
from trainguard.checks.support.registry import Problem, check
from trainguard.checks.support.wording import counted, listed
from trainguard.edits import Edit
from trainguard.facts.checkpoints import Role
from trainguard.facts.other_models import OtherInputFacts, OtherModeFacts, OtherWeightFacts, ReferenceFacts
from trainguard.findings import Severity

# Each is a pair: the bound where the weights are known to differ, and the bound where they are not.
_LIKELIHOOD_SHARES = (0.02, 0.1)
_DIVERGENCES = (0.005, 0.05)
_LEAST_NATS = 0.5

_COMPARABLE = Need("two passes without noise", lambda facts: facts.noise)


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
        is_apart = abs(own - reference) > max(_LEAST_NATS, _LIKELIHOOD_SHARES[bound] * abs(own))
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
