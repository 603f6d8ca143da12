"""GRPO and RLOO, which learn only from differences inside a group of completions."""

import difflib
import re
from dataclasses import replace

from trainguard.checks.preference.facts import RATIOS_KEPT, ImportanceFacts, RewardHistory, RolloutFacts, SamplingFacts
from trainguard.core import crashes
from trainguard.core.crashes import Crash
from trainguard.core.excerpts import text_excerpt
from trainguard.core.needs import need
from trainguard.core.privacy import private
from trainguard.core.registry import Problem, check
from trainguard.core.wording import NEARLY_ALL, counted, info_if, listed, of_all
from trainguard.findings import TOO_FEW_STEPS, Edit, Excerpt, Severity

_ROUNDS, _GROUPS, _GROUPS_AT_THE_END = 8, 32, 4
_PROMPTS_TO_MEET_EVERY_TASK = 256
_GROUPS_TO_GIVE_UP = 256
_ROUNDS_TO_LEARN = 50
_SCORES_OF_A_PROMPT = 8
_LOW_RATIO, _NO_RATIO, _STEPS_AT_THE_END = 0.01, 1e-12, 3
# Nats a token. Rounding and other kernels stay well below it.
_GAP_OF_ANOTHER_MODEL = 0.2
# Each is a cause and its fix.
_BARE_PROMPTS = (
    "the prompts are plain strings, so the model never sees its chat template, and goes on writing them",
    'make each prompt conversational, as [{"role": "user", "content": prompt}]',
)
_SCORES_THE_PROMPT = (
    "the reward reads the prompt or a column in place of the completion, or gives one score to a whole batch",
    "compute each score from that row's own completion",
)
_PENALTY_NAME = re.compile("penal|punish|overlong|repetition|violat|deduct|cost", re.IGNORECASE)


def _settled(rollouts: RolloutFacts, groups: int, rounds: int) -> bool:
    """Whether so many groups in a row rule out chance, or are all that a finished run had."""
    whole_run = rollouts.is_last and groups == rollouts.groups >= _GROUPS_AT_THE_END
    return whole_run or (groups >= _GROUPS and rounds >= _ROUNDS)


_ENOUGH_GROUPS = need(
    f"{_GROUPS} groups and {_ROUNDS} rounds, or a whole run",
    lambda rollouts: _settled(rollouts, rollouts.groups, rollouts.rounds),
    TOO_FEW_STEPS,
)
_KNOWN_COLUMNS = need(
    "the columns", lambda facts: facts.unmatched is not None, "the columns of the train set are not known"
)
_KNOWN_LENGTH = need("the number of prompts", lambda facts: facts.prompts is not None, "a stream has no length")


def _is_mastered(rollouts: RolloutFacts) -> bool:
    """Whether every completion of the flat streak got the best reward of the run, which earlier ones missed."""
    return rollouts.lowest_total < rollouts.highest_total == rollouts.lowest_in_streak


def _has_met_every_task(rollouts: RolloutFacts) -> bool:
    """Whether a reward that applies to only some prompts has had its chance."""
    epoch = min(rollouts.prompts or _PROMPTS_TO_MEET_EVERY_TASK, _PROMPTS_TO_MEET_EVERY_TASK)
    return rollouts.groups >= (min(epoch, _GROUPS) if rollouts.is_last else epoch)


def _example(rollouts: RolloutFacts) -> list[Excerpt]:
    return [text_excerpt("completion", rollouts.example)]


def _try_the_reward(rollouts: RolloutFacts, otherwise: str) -> str:
    hint = '. Here a completion is a list of messages: its text is completion[0]["content"]'
    return f"call it on this completion; if it is right, {otherwise}" + (hint if rollouts.chat_completions else "")


def _values(rollouts: RolloutFacts) -> str:
    """The latest score of each reward function, in words."""
    scored = [reward for reward in rollouts.rewards if reward.scored]
    scores = (f"gave {reward.last_value:g}" if reward.weight else "has weight 0" for reward in scored)
    return listed((f"{reward.name} {score}" for reward, score in zip(scored, scores, strict=True)), 6)


@check("greedy-sampling", Severity.ERROR, explains=["completions-identical", "rewards-flat"], assumes_library=True)
def greedy_sampling(facts: SamplingFacts) -> Problem | None:
    """Sampling is greedy, so all completions of a prompt are the same and every advantage is 0.

    Where the user's own code makes the rollouts it is info, and `completions-identical` measures the outcome.
    """
    if facts.greedy_setting is None:
        return None
    greedy, edit = facts.greedy_setting
    return Problem(
        "sampling is greedy, so all completions of a prompt are identical",
        f"{greedy} leaves one choice for each token",
        f"set {edit}",
        severity=info_if(facts.own_rollouts),
        edits=[edit],
    )


@check(
    "reward-argument-unmatched",
    Severity.ERROR,
    crashes=[Crash(TypeError, r"trl\.|[Uu]nsloth", "required (positional|keyword-only) argument")],
    needs=[_KNOWN_COLUMNS],
    assumes_library=True,
)
def reward_argument_unmatched(facts: SamplingFacts) -> Problem | None:
    """A reward function requires an argument that is neither a dataset column nor given by the trainer.

    A `rollout_func` or an override may supply more arguments, so there it is info unless the call crashes.
    """
    if not facts.unmatched:
        return None
    function, (argument, *_) = next(iter(facts.unmatched.items()))
    cause = "the trainer passes prompts, completions and each dataset column by its name"
    edits = []
    if argument in facts.removed_columns:
        edits = [Edit("remove_unused_columns", False)]
        cause, fix = "remove_unused_columns=True removes that column", f"set {edits[0]}"
    elif near := difflib.get_close_matches(argument, [*set(facts.columns) - {"prompt"}, "prompts", "completions"], n=1):
        fix = f"rename the argument to {private(near[0])}"
    else:
        fix = f"add a column named {argument} to the dataset"
    return Problem(
        f"the reward function {function} asks for {argument}, which matches no column",
        cause,
        fix,
        evidence=f"the dataset's columns are {private(listed(facts.columns, 12))}",
        severity=info_if(facts.own_rollouts),
        edits=edits,
    )


@check(
    "too-few-prompts",
    Severity.ERROR,
    explains=["no-steps", "stream-exhausted"],
    crashes=crashes.NO_ROWS,
    needs=[_KNOWN_LENGTH],
    assumes_library=True,
)
def too_few_prompts(facts: SamplingFacts) -> Problem | None:
    """The data has fewer prompts than one generation batch, and the sampler drops an incomplete batch."""
    assert facts.prompts is not None
    if not 0 < facts.prompts < facts.prompts_per_batch:
        return None
    return Problem(
        "no training step will run: the data is smaller than one generation batch",
        "the sampler drops an incomplete generation batch",
        f"add prompts, or lower batch size x accumulation x processes to {facts.prompts * facts.generations}, "
        f"or to a smaller multiple of {facts.generations}",
        evidence=f"{counted(facts.prompts, 'prompt')}, where one generation batch needs {facts.prompts_per_batch} "
        f"at num_generations={facts.generations}",
    )


@check("reward-always-none", Severity.ERROR, explains=["rewards-flat"])
def reward_always_none(rollouts: RolloutFacts) -> Problem | None:
    """A reward function has returned only None or NaN.

    An error when all of them have, for 32 groups and 8 rounds. One among several may abstain by task, so it is a
    warning only after a whole epoch or 256 prompts, or at the end of a run of 32 groups. A shorter run ends with info.
    """
    silent = [reward.name for reward in rollouts.rewards if not reward.scored]
    everything = len(silent) == len(rollouts.rewards)
    due = _settled(rollouts, rollouts.groups, rollouts.rounds) if everything else _has_met_every_task(rollouts)
    if not silent or not (due or rollouts.is_last):
        return None
    return Problem(
        f"the reward function {listed(silent)} has returned only None or NaN",
        "TRL takes that for 'does not apply', so " + ("nothing is rewarded" if everything else "it has no effect"),
        "call it on this completion, and check the condition or the except clause that gives None",
        evidence=f"{counted(rollouts.completions, 'completion')} so far",
        excerpts=_example(rollouts),
        severity=Severity.INFO if not due else None if everything else Severity.WARNING,
    )


@check(
    "completions-cut-off",
    Severity.ERROR,
    explains=["rewards-flat", "completions-identical", "reward-never-pays"],
    needs=[_ENOUGH_GROUPS],
)
def completions_cut_off(rollouts: RolloutFacts) -> Problem | None:
    """Completions reach `max_completion_length` before they end.

    It is judged after 32 groups and 8 rounds.

    - An error when 95% are cut off and `mask_truncated_completions` masks them.
    - An error when 95% are, and no reward has varied inside a group in 256 groups, or in a whole run of 32.
    - A warning from 90%, since the model is then never rewarded for an ending; info from half. At the end of a shorter
      run it is a warning only if they are masked or the rewards are flat.
    - Info for plain text that every reward function tells apart all the same: a continuation need not end.
    """
    share = rollouts.cut_off / max(rollouts.completions, 1)
    if share < 0.5:
        return None
    limit, flat = rollouts.max_completion_length, rollouts.flat_streak == rollouts.groups
    needs_an_ending = rollouts.chat_completions or not all(
        reward.has_varied for reward in rollouts.rewards if reward.weight
    )
    is_certain = flat or rollouts.masks_truncated or (needs_an_ending and rollouts.groups >= _GROUPS)
    severity = Severity.WARNING if share >= NEARLY_ALL and is_certain else Severity.INFO
    taught_nothing = flat and rollouts.groups >= (_GROUPS if rollouts.is_last else _GROUPS_TO_GIVE_UP)
    cause = "they are scored with no ending"
    if flat:
        cause += (
            f", and no reward varies inside a group ({_values(rollouts)}); if that stays so, the fault is the reward's"
        )
    if rollouts.masks_truncated:
        cause = "mask_truncated_completions=True takes each of them out of the loss"
    edit = Edit("max_completion_length", max(4 * (limit or 0), 256), is_minimum=True)
    fix = f"set {edit} for a start, and check that the model emits its EOS token"
    if rollouts.lacks_chat_template:
        fix += f"; for a chat model, {_BARE_PROMPTS[1]}, since plain strings get no chat template"
    return Problem(
        f"{of_all(rollouts.cut_off, rollouts.completions, 'completion')} were "
        f"truncated at max_completion_length={limit}",
        cause,
        fix,
        edits=[edit],
        excerpts=_example(rollouts),
        severity=Severity.ERROR if share >= 0.95 and (rollouts.masks_truncated or taught_nothing) else severity,
    )


@check("completions-identical", Severity.WARNING, explains=["rewards-flat"], needs=[_ENOUGH_GROUPS])
def completions_identical(rollouts: RolloutFacts) -> Problem | None:
    """The completions in each group are the same text, for 32 groups and 8 rounds in a row.

    It is info if they all get the best reward of the run, since the task is then mastered.
    """
    if not _settled(rollouts, rollouts.clone_streak, rollouts.flat_rounds):
        return None
    return Problem(
        f"the completions were identical within each of the last {counted(rollouts.clone_streak, 'group')}",
        "sampling is nearly greedy, or the policy has collapsed, so no completion can be preferred",
        "raise temperature to 1.0 or more, and raise top_p or top_k if they are set low",
        excerpts=_example(rollouts),
        severity=Severity.INFO if _is_mastered(rollouts) else None,
    )


@check("rewards-flat", Severity.WARNING, needs=[_ENOUGH_GROUPS])
def rewards_flat(rollouts: RolloutFacts) -> Problem | None:
    """The reward does not vary inside any group, step after step, so every advantage is 0.

    Some flat groups are normal with a pass-or-fail reward. A warning after 32 groups and 8 rounds in a row, or at the
    end of a run of 4 groups or more that had no other kind. It is info if the reward has risen to the best of the run
    and stays there, since the task is then mastered. The cause is chosen from the scores, the weights and the prompts.
    """
    is_scored = any(reward.scored for reward in rollouts.rewards)
    if not is_scored or not _settled(rollouts, rollouts.flat_streak, rollouts.flat_rounds):
        return None
    cause, fix = _why_rewards_are_flat(rollouts)
    return Problem(
        f"the reward was the same within each of the last {counted(rollouts.flat_streak, 'group')}",
        cause,
        fix,
        _values(rollouts),
        excerpts=_example(rollouts),
        severity=Severity.INFO if _is_mastered(rollouts) else None,
    )


def _why_rewards_are_flat(rollouts: RolloutFacts) -> tuple[str, str]:
    scored = [reward for reward in rollouts.rewards if reward.scored]
    counting = [reward for reward in scored if reward.weight]
    if _is_mastered(rollouts):
        return "every completion now gets the best reward of the run", "stop here, or go on with harder prompts"
    if not counting or any(reward.has_varied and not reward.weight for reward in scored):
        return "the functions that tell completions apart have a weight of 0", "raise their reward_weights"
    if rollouts.lowest_total < rollouts.highest_total and not any(reward.has_varied for reward in counting):
        return _SCORES_THE_PROMPT
    unpaid = [reward.name for reward in counting if reward.last_value <= 0]
    if not unpaid:
        return (
            "every completion gets the same marks: the test passes anything, as one does that pays where it cannot "
            "parse the reference, or the task is too easy",
            "call the function on a wrong answer; if that gets less, train on harder prompts",
        )
    if rollouts.lacks_chat_template and len(unpaid) == len(counting):
        return _BARE_PROMPTS
    return (
        f"no completion earns {listed(unpaid)}: the model never produces what it looks for, or its test cannot match",
        _try_the_reward(rollouts, "the task is too hard: give partial credit, or teach the format with SFT first"),
    )


@check("reward-never-pays", Severity.WARNING, explains=["reward-never-varies"], needs=[_ENOUGH_GROUPS])
def reward_never_pays(rollouts: RolloutFacts) -> Problem | None:
    """One of several reward functions has given every completion the same score, of 0 or less, while others teach.

    A hard test may be passed only late, so it is judged after 256 groups and 50 rounds, or at the end of a run of 32
    groups. A reward that is mastered is above 0, and is fine. So is a penalty that stays at 0. To tell, the function is
    tried in a forked process on an empty completion, on a long loop and on the whole vocabulary. It counts as a penalty
    if it gives one of them less than 0 or cannot be tried, has a negative weight, or is logged under such a name.
    """
    has_waited = rollouts.groups >= _GROUPS_TO_GIVE_UP and rollouts.rounds >= _ROUNDS_TO_LEARN
    is_due = has_waited or (rollouts.is_last and rollouts.groups >= _GROUPS)
    if not is_due or not rollouts.some_reward_varies:
        return None
    if not (unpaid := tuple(filter(_has_never_paid, rollouts.rewards))):
        return None
    fix = _try_the_reward(rollouts, "the model never gets there, and needs partial credit or SFT")
    return Problem(
        f"the reward function {listed(reward.name for reward in unpaid)} has never paid, so it teaches nothing",
        f"no completion meets its test: {_values(replace(rollouts, rewards=unpaid))} every time",
        fix,
        evidence=f"{counted(rollouts.completions, 'completion')} so far",
        excerpts=_example(rollouts),
    )


def _has_never_paid(reward: RewardHistory) -> bool:
    if reward.weight <= 0 or reward.scored < _GROUPS or len(reward.values) > 1:
        return False
    if reward.last_value != 0:
        return reward.last_value < 0
    return not _PENALTY_NAME.search(reward.name) and not reward.read_may_be_penalty()


@check("reward-never-varies", Severity.INFO, needs=[_ENOUGH_GROUPS])
def reward_never_varies(rollouts: RolloutFacts) -> Problem | None:
    """One of several reward functions has never differed inside a group, for 32 groups and 8 rounds.

    It then teaches nothing. That is only info, because it may be mastered, or be a penalty that is never incurred. It
    is a warning if it has given 8 different scores across the groups, since it then scores the prompt and not the
    completion. A function that stays at one score of 0 or less is left to `reward-never-pays`. One with a weight of 0
    is only logged, and is not judged.
    """
    idle = tuple(reward for reward in rollouts.rewards if reward.weight and reward.scored and not reward.has_varied)
    if not idle or not rollouts.some_reward_varies:
        return None
    if of_prompt := [reward.name for reward in idle if len(reward.values) >= _SCORES_OF_A_PROMPT]:
        return Problem(
            f"the reward function {listed(of_prompt)} differs between prompts, and never between their completions",
            *_SCORES_THE_PROMPT,
            excerpts=_example(rollouts),
            severity=Severity.WARNING,
        )
    return Problem(
        f"the reward function {listed(reward.name for reward in idle)} has never varied inside a group",
        f"only differences inside a group are learned from, and {_values(replace(rollouts, rewards=idle))}",
        "if it should tell completions apart, call it on this one and on a wrong answer, which must not score the same",
        excerpts=_example(rollouts),
    )


def _ratios_to_judge(facts: ImportanceFacts) -> tuple[float, ...]:
    is_enough = facts.steps >= (_STEPS_AT_THE_END if facts.is_last else _ROUNDS)
    return facts.ratios[-_ROUNDS:] if is_enough else ()


@check(
    "importance-ratios-vanish",
    Severity.ERROR,
    needs=[need(f"{_ROUNDS} steps, or a whole run", _ratios_to_judge, TOO_FEW_STEPS)],
)
def importance_ratios_vanish(facts: ImportanceFacts) -> Problem | None:
    """The importance ratios against vLLM have fallen to 0, and GRPO multiplies its loss by them.

    Their mean is 1 where the engine samples from the policy. A warning when it stays under 0.01 for 8 steps, or for all
    of a shorter run of 3 or more. An error under 1e-12, where Adam no longer scales the gradient back up, for the first
    32 steps or for all of a shorter run.
    """
    ratios = _ratios_to_judge(facts)
    if max(ratios) >= _LOW_RATIO:
        return None
    is_whole_start = facts.steps == RATIOS_KEPT or (facts.is_last and facts.steps < RATIOS_KEPT)
    edits = []
    if facts.logprob_gap < _GAP_OF_ANOTHER_MODEL and facts.mode.startswith("sequence"):
        edits = [Edit("vllm_importance_sampling_mode", "token_truncate")]
        cause = f"under {facts.mode}, the small differences of all tokens of a completion add up to one ratio"
        fix = f"set {edits[0]}"
    elif facts.logprob_gap < _GAP_OF_ANOTHER_MODEL:
        cause = "the engine agrees with the policy, and the bounds on the ratio leave out nearly every token"
        fix = "set the bounds on the importance ratio back to their defaults, which keep a ratio of 1"
    else:
        cause = "vLLM does not sample from the policy: its weights are stale or differ, or it filters its tokens"
        fix = (
            "load the same model, dtype and quantization in vLLM, check that the trainer's weights reach it, and "
            "turn off top_p, top_k, min_p and structured outputs; use_vllm=False generates with the policy itself"
        )
    return Problem(
        "the importance ratios against vLLM are near 0, so the rewards give almost no gradient",
        cause,
        fix,
        evidence=f"the mean ratio was at most {max(ratios):.2g} in the last {counted(len(ratios), 'step')}; "
        f"a token's log-probability differs by {facts.logprob_gap:.2g} between vLLM and the policy",
        severity=None if is_whole_start and max(facts.ratios) < _NO_RATIO else Severity.WARNING,
        edits=edits,
    )
