from tests import kit
from tests.checks.preference.test_rollouts import length, online, talker
from tests.checks.scenarios import error, healthy, warning

SMALL = {"per_device_train_batch_size": 8, "max_completion_length": 8}


def near_twins():
    return kit.pairs([(question, good + " Yes.", good + " Yet.") for question, good, _ in kit.facts()])


@warning("chosen-likelihood-collapsed", "set learning_rate=1e-06", stack="mid")
def dpo_at_a_ruinous_rate(guard, fix):
    return kit.dpo(guard, near_twins(), max_steps=20, **fix.settings(learning_rate=0.3))


@healthy("chosen-likelihood-collapsed", stack="mid")
def dpo_with_a_mild_fall(guard):
    return kit.dpo(guard, near_twins(), learning_rate=3e-3, max_steps=12)


@warning("policy-degenerated", "set learning_rate=1e-06", stack="mid")
def policy_rambles_at_a_ruinous_rate(guard, fix):
    def shortness(completion_ids, **_):
        return [-float(len(ids)) for ids in completion_ids]

    return online(guard, shortness, max_steps=20, **SMALL, **fix.settings(learning_rate=0.3))


@healthy("policy-degenerated", "reward-never-pays", noted=["reward-never-varies"], stack="mid")
def mastered_reward_and_unused_penalty(guard):
    def is_text(completions, **_):
        return [float(isinstance(text, str)) for text in completions]

    def manners(completions, **_):
        return [-1.0 if "ferry" in text and "crew" in text else 0.0 for text in completions]

    return online(guard, [length, is_text, manners], max_steps=20, **SMALL)


@healthy("reward-never-pays", stack="mid")
def penalties_that_are_never_incurred(guard):
    def brevity(completions, **_):
        return [min(0.0, 500.0 - len(text)) for text in completions]

    def variety(completion_ids, solution, **_):
        return [-1.0 if len(ids) > 20 * len(set(ids)) else 0.0 for ids in completion_ids]

    def disclaimer_penalty(completions, **_):
        return [-1.0 if "as a language model" in text else 0.0 for text in completions]

    return online(guard, [length, brevity, variety, disclaimer_penalty], max_steps=8)


@warning("reward-never-pays", "boxed gave 0", stack="mid")
def one_of_two_rewards_never_pays(guard, fix):
    def boxed(completions, **_):
        if fix.says("partial credit"):
            return [len(set(text) & set("boxed{")) / 6 for text in completions]
        return [float("boxed{" in text.split("\n")[-1]) for text in completions]

    return online(guard, [boxed, length], max_steps=8)


def slow_talker(tok):
    """It ends its turn about one token in fifty."""
    model = talker(tok)
    model.lm_head.weight.data[tok.eos_token_id, 0] *= 0.35
    return model


@error("completions-cut-off", "no reward varies", stack="mid")
def every_completion_cut_before_its_answer(guard, fix):
    def answered(completion_ids, **_):
        return [float(len(ids) > 12) for ids in completion_ids]

    return online(guard, answered, policy=slow_talker, max_steps=8, **fix.settings(max_completion_length=2))


@healthy(noted=["rewards-flat"], stack="mid")
def task_mastered_after_the_first_round(guard):
    def solved(completions, trainer_state, **_):
        return [float(trainer_state.global_step > 0 or index % 2) for index in range(len(completions))]

    return online(guard, solved, max_steps=10)
