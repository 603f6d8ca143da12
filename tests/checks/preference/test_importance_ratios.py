"""GRPO against an engine that stands in for vLLM, which needs a GPU. The ratios and their logs are TRL's own."""

import copy
from unittest import mock

import torch

from tests.checks.preference.test_rollouts import online
from tests.checks.scenarios import error, healthy, warning


def with_engine(guard, *, other_weights=None, drift=0.0, tokens=12, **settings):
    """It samples from the policy, or from a copy of it with `other_weights`, and reports `drift` nats too much."""

    class Engine:
        return_sampling_mask = False

        def __init__(self, model, processing_class, **_):
            self.model, self.end = model, processing_class.eos_token_id
            if other_weights:
                self.model = other_weights(copy.deepcopy(model))

        def sync_weights(self):
            pass

        @torch.no_grad()
        def generate(self, prompts, **_):
            completions, logprobs = [], []
            for prompt in prompts:
                ids = [*torch.randint(6, 400, (tokens - 1,)).tolist(), self.end]
                hidden = self.model.model(torch.tensor([prompt + ids])).last_hidden_state[0, len(prompt) - 1 : -1]
                rated = (hidden @ self.model.lm_head.weight.T).log_softmax(-1)
                if other_weights:
                    ids = rated.argmax(-1).tolist()
                completions.append(ids)
                logprobs.append((rated.gather(1, torch.tensor(ids)[:, None]) + drift).tolist())
            return prompts, completions, logprobs, None, None

    usual = {"per_device_train_batch_size": 4, "max_steps": 3, "max_completion_length": tokens + 1}
    with mock.patch("trl.trainer.grpo_trainer.VLLMGeneration", Engine):
        return online(guard, use_vllm=True, vllm_mode="colocate", **{**usual, **settings})


def sure_of_other_tokens(model):
    model.lm_head.weight.data.normal_(std=2.0)
    return model


@error("importance-ratios-vanish", "does not sample from the policy", stack="new")
def engine_holds_other_weights(guard, fix):
    return with_engine(guard, other_weights=None if fix.says("load the same model") else sure_of_other_tokens)


@warning("importance-ratios-vanish", "add up", stack="new")
def small_differences_add_up_over_a_long_completion(guard, fix):
    return with_engine(guard, drift=0.1, tokens=64, **fix.settings(max_steps=8))


@error("importance-ratios-vanish", "the bounds", stack="new")
def lower_bound_above_one(guard, fix):
    bounds = {} if fix.says("back to their defaults") else {"vllm_importance_sampling_clip_min": 1.5}
    return with_engine(guard, drift=0.01, vllm_importance_sampling_mode="token_mask", **bounds)


@healthy("importance-ratios-vanish", stack="new")
def engine_differs_by_rounding(guard):
    return with_engine(guard, drift=0.02, tokens=64, max_steps=8)
