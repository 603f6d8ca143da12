import difflib
import math

import torch
import trl

from tests import kit
from tests.checks.scenarios import error, healthy, info, warning


def talker(tok):
    """A random model that ends its turn about one token in three."""
    model = kit.llama(tok)
    with torch.no_grad():
        model.get_input_embeddings().weight[:, 0] = 0.2
        model.lm_head.weight[tok.eos_token_id, 0] = math.log(len(tok) / 2) / 3.7
    return model


def length(completions, **_):
    return [float(len(text)) for text in completions]


def online(guard, rewards=length, prompts=40, policy=talker, name="GRPO", cls=None, extra=None, **settings):
    tok = kit.tokenizer()
    rows = [{"prompt": q, "solution": a, "task": index % 2} for index, (q, a, _) in enumerate(kit.facts(prompts))]
    usual = {
        "per_device_train_batch_size": 16,
        "num_generations": 4,
        "max_completion_length": 12,
        "beta": 0.0,
        "learning_rate": 1e-5,
    }
    args = kit.arguments(getattr(trl, f"{name}Config"), **{**usual, **settings})
    cls = cls or getattr(trl, f"{name}Trainer")
    return cls(
        policy(tok),
        reward_funcs=rewards,
        args=args,
        train_dataset=kit.table(rows),
        processing_class=tok,
        callbacks=[guard] if guard else [],
        **(extra or {}),
    )


def too_short(fix):
    """Settings under which no completion can end before its fourth token, and the limit is 3."""
    return fix.settings(max_completion_length=3, generation_kwargs={"min_new_tokens": 3})


@error("greedy-sampling", "top_k=0", stack="mid")
def top_k_of_one(guard, fix):
    return online(guard, **fix.settings(top_k=1))


@error("greedy-sampling", "generation_kwargs={'do_sample': True}", stack="mid")
def sampling_turned_off_in_rloo(guard, fix):
    return online(guard, name="RLOO", **fix.settings(generation_kwargs={"do_sample": False}))


@warning("completions-identical", stack="mid")
def temperature_near_zero(guard, fix):
    return online(guard, temperature=1.0 if fix.says("raise temperature to 1.0") else 1e-4, max_steps=8)


@error("reward-argument-unmatched", "rename the argument to solution", stack="mid")
def argument_misspelled(guard, fix):
    if fix.says("rename the argument to solution"):
        return online(guard, lambda completions, solution, **_: length(completions))
    return online(guard, lambda completions, solutions, **_: length(completions))


@error("too-few-prompts", "3 prompts", "needs 4", stack="mid")
def three_prompts(guard, fix):
    return online(guard, prompts=3, per_device_train_batch_size=12 if fix.says("processes to 12") else 16)


@error("reward-always-none", "abstain", stack="mid")
def the_only_reward_is_none(guard):
    def abstain(completions, **_):
        return [None] * len(completions)

    return online(guard, abstain, max_steps=12)


@warning("reward-always-none", "judge", stack="mid")
def one_of_two_rewards_is_nan(guard):
    def judge(completions, **_):
        return [math.nan] * len(completions)

    return online(guard, [judge, length], prompts=12, max_steps=4)


@error("completions-cut-off", "mask_truncated_completions", stack="mid")
def every_completion_cut_and_masked(guard, fix):
    return online(guard, mask_truncated_completions=True, max_steps=8, **too_short(fix))


def as_chats(guard, rewards, **settings):
    built = online(guard, rewards, max_steps=8, **settings)
    built.train_dataset = built.train_dataset.map(lambda row: {"prompt": [kit.user(row["prompt"])]})
    return built


@warning("rewards-flat", "plain strings", stack="mid")
def reward_never_met_by_a_chat_model_without_its_template(guard):
    return online(guard, lambda completions, **_: [0.0] * len(completions), max_steps=8)


@warning("rewards-flat", "passes anything", stack="mid")
def full_marks_for_everything(guard):
    return as_chats(guard, lambda completions, **_: [1.0] * len(completions))


@warning("rewards-flat", "exact gave 0", "completion", stack="mid")
def reward_never_met(guard, fix):
    def exact(completions, solution, **_):
        pairs = [(turns[0]["content"], wanted) for turns, wanted in zip(completions, solution, strict=True)]
        if fix.says("give partial credit"):
            return [difflib.SequenceMatcher(None, text, wanted).ratio() for text, wanted in pairs]
        return [float(text == wanted) for text, wanted in pairs]

    return as_chats(guard, exact)


@error("nothing-trainable", stack="mid")
def frozen_policy(guard, fix):
    is_trained = fix.says("call requires_grad_(True)")
    return online(guard, policy=lambda tok: talker(tok).requires_grad_(is_trained))


@healthy(
    "rewards-flat", "completions-identical", "greedy-sampling", "too-few-prompts", "completions-cut-off", stack="mid"
)
def rare_reward_with_many_flat_groups(guard):
    def is_long(completions, completion_ids, **_):
        return [float(len(ids) > 2) for ids in completion_ids]

    return online(guard, is_long, top_k=50, mask_truncated_completions=True, max_steps=10)


@healthy("reward-always-none", "reward-never-varies", "reward-argument-unmatched", stack="mid")
def rewards_that_abstain_by_task(guard):
    def for_task(wanted):
        return lambda completions, task, bonus=0, **_: [
            len(text) + bonus if kind == wanted else None for text, kind in zip(completions, task, strict=True)
        ]

    return online(guard, [for_task(0), for_task(1)], name="RLOO", max_steps=10)


@warning("completions-cut-off", "max_completion_length=3", stack="mid")
def every_completion_cut_but_scored(guard, fix):
    def has_ended(completion_ids, **_):
        return [float(ids[-1] == kit.tokenizer().eos_token_id) for ids in completion_ids]

    return online(guard, [length, has_ended], max_steps=8, **too_short(fix))


@healthy(noted=["completions-cut-off"], stack="mid")
def text_continued_for_a_fixed_length(guard):
    return online(guard, max_steps=8, max_completion_length=3, generation_kwargs={"min_new_tokens": 3})


@info("reward-never-varies", "never gave 0", stack="mid")
def one_of_two_rewards_is_always_zero(guard):
    def never(completions, **_):
        return [0.0] * len(completions)

    return online(guard, [never, length])


@warning("reward-never-varies", "differs between prompts", stack="mid")
def one_of_two_rewards_scores_the_prompt(guard, fix):
    def of_the_prompt(prompts, completions, **_):
        texts = completions if fix.says("from that row's own completion") else prompts
        return [float(sum(map(ord, text))) for text in texts]

    return online(guard, [of_the_prompt, length], max_steps=8)


@healthy("reward-never-varies", stack="mid")
def figure_of_the_prompt_logged_with_weight_zero(guard):
    def difficulty(prompts, **_):
        return [float(sum(map(ord, text))) for text in prompts]

    return online(guard, [difficulty, length], reward_weights=[0.0, 1.0], max_steps=8)


@warning("rewards-flat", "no completion earns correct:", stack="mid")
def the_format_always_pays_and_the_answer_never(guard):
    def layout(completions, **_):
        return [1.0] * len(completions)

    def correct(completions, **_):
        return [0.0] * len(completions)

    return online(guard, [layout, correct], max_steps=8)
