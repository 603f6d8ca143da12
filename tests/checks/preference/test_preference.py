import importlib
import random

import transformers as hf
import trl
from peft import get_peft_model

from tests import kit
from tests.checks.scenarios import error, healthy, warning
from tests.kit import FILLER, dpo, facts, kto, kto_rows, llama, pairs
from trainguard import GuardedKTOTrainer


def reward(guard, rows=None, **settings):
    def scorer(tok):
        return [llama(tok, hf.LlamaForSequenceClassification, num_labels=1)]

    return kit.with_reference(trl.RewardTrainer, trl.RewardConfig, guard, rows or pairs(), models=scorer, **settings)


def no_reference(name, guard, rows=None, max_prompt_length=128, **settings):
    module = importlib.import_module(f"trl.experimental.{name.lower()}") if kit.STACK == "new" else trl
    settings.update({} if kit.STACK == "new" else {"max_prompt_length": max_prompt_length})
    cls, config = getattr(module, f"{name}Trainer"), getattr(module, f"{name}Config")
    return kit.with_reference(cls, config, guard, rows or pairs(), models=lambda tok: [llama(tok)], **settings)


def same_opening():
    return pairs([(q, FILLER + good, FILLER + bad) for q, good, bad in facts()])


def desirable_prompts_are_long():
    return [{**example, "prompt": FILLER * example["label"] + example["prompt"]} for example in kto_rows()]


def one_class(fix, label):
    """Rows of one label, and in the second run as many more with the other."""
    rows = [example for example in kto_rows(n=48) if example["label"] is label]
    if fix.says(f"add rows with label={not label}, shuffle"):
        rows += [example for example in kto_rows(n=48) if example["label"] is not label]
        random.Random(0).shuffle(rows)
    return rows


def relabeled(fix, rows, expected):
    rows = fix.dataset("dataset.map", rows, changes=["label"])
    assert not fix or [example["label"] for example in rows] == expected
    return rows


def copied_sides(fix):
    is_mended = fix.says("read chosen and rejected from different fields")
    return pairs([(q, good, bad if is_mended else good) for q, good, bad in facts()])


def blank(fix, side):
    is_mended = fix.says(f"read {side} from the field that holds the answer")
    return pairs() if is_mended else [{**example, side: ""} for example in pairs()]


def long_answers():
    return pairs([(q, good + FILLER, bad + FILLER) for q, good, bad in facts()])


@error("kto-one-class", "no undesirable rows", stack="mid")
def all_desirable(guard, fix):
    return kto(guard, one_class(fix, True))


@error("kto-one-class", "no desirable rows", "before preparation")
def all_undesirable_in_the_guarded_trainer(guard, fix):
    return kto(guard, one_class(fix, False), GuardedKTOTrainer)


@error("kto-one-class", "max_length=48", stack="new")
def one_class_after_length_filtering(guard, fix):
    return kto(guard, desirable_prompts_are_long(), max_length=128 if fix.says("raise max_length") else 48)


@warning("kto-one-class", "sample", stack="new")
def one_class_in_a_stream(guard, fix):
    return kto(guard, kit.stream(one_class(fix, True)), max_steps=16)


@healthy(
    "kto-one-class",
    "kto-labels-not-boolean",
    "kto-imbalance",
    "kto-contradictory-labels",
    "kto-zero-weight",
    stack="new",
)
def each_prompt_under_both_integer_labels(guard):
    return kto(
        guard,
        [
            {"prompt": q, "completion": " " + a, "label": y}
            for q, *both in facts(12)
            for a, y in zip(both, (1, 0), strict=True)
        ],
    )


@healthy(skipped=["kto-one-class"], stack="new")
def short_stream_of_both_classes(guard):
    return kto(guard, kit.stream(sorted(kto_rows(), key=lambda example: example["label"])), max_steps=4)


@error("kto-labels-not-boolean", "is -1", '["label"] > 0', stack="mid")
def plus_and_minus_one(guard, fix):
    return kto(guard, relabeled(fix, kto_rows(lambda index: 1 - 2 * (index % 2)), [True, False] * 12))


@error("kto-labels-not-boolean", "a score")
def scores_as_labels(guard, fix):
    rows = relabeled(fix, kto_rows(lambda index: index / 24), [False] * 12 + [True] * 12)
    return kto(guard, rows, GuardedKTOTrainer)


@error("kto-labels-not-boolean", "None", "row 7")
def one_label_is_none(guard, fix):
    rows = kto_rows(lambda index: None if index == 7 else index % 2 == 0)
    return kto(guard, fix.dataset("dataset.filter", rows, drops=[7]), GuardedKTOTrainer)


@error("kto-labels-not-boolean", "a string", stack="new")
def streamed_words_as_labels(guard, fix):
    rows = kit.stream(kto_rows(lambda index: ["Yes", "no"][index % 2]))
    return kto(guard, relabeled(fix, rows, [True, False] * 12))


@warning("kto-imbalance", "set undesirable_weight=6.12")
def seven_to_one(guard, fix):
    return kto(guard, kto_rows(lambda index: index % 8 != 0), **fix.settings())


@healthy("kto-imbalance")
def seven_to_one_with_the_advised_weight(guard):
    return kto(guard, kto_rows(lambda index: index % 8 != 0), undesirable_weight=6.12)


@warning("kto-zero-weight", "set desirable_weight=1")
def weight_of_zero(guard, fix):
    return kto(guard, **fix.settings(desirable_weight=0.0))


@warning("kto-contradictory-labels", "all 24 rows")
def each_completion_under_both_labels(guard, fix):
    is_mended = fix.says("take the False row from the rejected answer")
    rows = [
        {"prompt": q, "completion": " " + answer, "label": label}
        for q, good, bad in facts(12)
        for answer, label in ((good, True), (bad if is_mended else good, False))
    ]
    return kto(guard, rows)


@error("token-id-out-of-range", "another model's")
def kto_with_a_smaller_table(guard, fix):
    # The kit has one tokenizer, so it is the models that are made to match.
    sizes = {} if fix.says("from the same checkpoint") else {"vocab_size": 300}
    return kto(guard, models=lambda tok: [llama(tok, **sizes), llama(tok, **sizes)])


@error("pairs-identical", "all 24 pairs", stack="mid")
def rejected_copied_from_chosen(guard, fix):
    return dpo(guard, copied_sides(fix))


@error("pairs-identical", "sample", stack="new")
def rejected_copied_from_chosen_in_a_stream(guard, fix):
    return dpo(guard, kit.stream(copied_sides(fix)), max_steps=4)


@warning("pairs-identical", "8 of 24 pairs", stack="mid")
def a_third_of_the_reward_pairs_are_equal(guard, fix):
    rows = pairs([(q, good, bad if index % 3 else good) for index, (q, good, bad) in enumerate(facts())])
    return reward(guard, fix.dataset("dataset.filter", rows, drops=range(0, 24, 3)))


@healthy("reference-shares-weights", "beta-zero", noted=["pairs-identical"], stack="mid")
def one_equal_pair_and_one_empty_side(guard):
    return dpo(guard, pairs([*facts(), ("Why?", "So.", "So."), ("How?", "Thus.", "")]))


@error("pairs-identical-after-truncation", "set max_length=", stack="mid")
def dpo_cut_before_the_sides_differ(guard, fix):
    return dpo(guard, same_opening(), truncation_mode="keep_start", **fix.settings(max_length=48))


@error("pairs-identical-after-truncation", "set max_length=", stack="new")
def orpo_cut_before_the_sides_differ(guard, fix):
    return no_reference("ORPO", guard, same_opening(), **fix.settings(max_length=48))


@warning("stop-token-truncated", "set max_length=", stack="mid")
def dpo_answers_cut_before_their_end(guard, fix):
    return dpo(guard, long_answers(), truncation_mode="keep_start", **fix.settings(max_length=48))


@warning("stop-token-truncated", "set max_length=", stack="mid")
def orpo_answers_cut_before_their_end(guard, fix):
    return no_reference("ORPO", guard, long_answers(), max_prompt_length=32, **fix.settings(max_length=48))


@warning("stop-token-truncated", "max_length=500 was set after the trainer was built", stack="new")
def dpo_limit_raised_on_the_built_trainer(guard, fix):
    built = dpo(guard, long_answers(), **fix.settings(max_length=48))
    if not fix:
        built.args.max_length = 500
    return built


@warning("stop-token-truncated", "raise max_length above 48", "after the trainer was built", stack="new")
def dpo_limit_raised_on_the_built_trainer_of_a_stream(guard, fix):
    is_mended = fix.says("in the config, before the trainer is built")
    built = dpo(guard, kit.stream(long_answers()), max_length=500 if is_mended else 48, max_steps=4)
    built.args.max_length = 500
    return built


@error("rows-dropped", "at 4 tokens", "max_length=500 was set after the trainer was built", stack="new")
def dpo_limit_raised_after_the_rows_were_dropped(guard, fix):
    built = dpo(guard, **fix.settings(max_length=4))
    if not fix:
        built.args.max_length = 500
    return built


@healthy("pairs-identical-after-truncation", stack="mid")
def long_shared_opening_that_fits(guard):
    return dpo(guard, same_opening())


@warning("pair-side-empty", "the rejected answer", stack="mid")
def rejected_is_blank(guard, fix):
    return dpo(guard, blank(fix, "rejected"))


@warning("pair-side-empty", "the chosen answer", stack="mid")
def chosen_is_blank_for_a_reward_model(guard, fix):
    return reward(guard, blank(fix, "chosen"))


@error("rows-dropped", "all 24 rows", "set max_length=", stack="new")
def dpo_drops_every_row(guard, fix):
    return dpo(guard, **fix.settings(max_length=4))


@error("rows-dropped", "set max_length=", stack="new")
def cpo_drops_every_row(guard, fix):
    return no_reference("CPO", guard, **fix.settings(max_length=4))


@warning("rows-dropped", "12 of 24 rows", "longer than max_length=64", stack="mid")
def reward_trainer_drops_long_pairs(guard, fix):
    rows = pairs([(FILLER * (index % 2) + q, *both) for index, (q, *both) in enumerate(facts())])
    return reward(guard, rows, **fix.settings(max_length=64))


@warning("rows-dropped", "8 of 24 rows", "set max_length=", stack="new")
def guarded_kto_counts_its_dropped_rows(guard, fix):
    rows = [{**example, "prompt": FILLER * (index < 8) + example["prompt"]} for index, example in enumerate(kto_rows())]
    return kto(guard, rows, GuardedKTOTrainer, **fix.settings(max_length=64))


@error("reference-shares-weights", "ref_model=None", stack="mid")
def reference_on_the_policys_tensors(guard, fix):
    def models(tok):
        policy, reference = llama(tok), llama(tok)
        reference.load_state_dict(policy.state_dict(), assign=True)
        # With no reference, TRL loads one from the policy's folder.
        policy.save_pretrained("policy")
        policy.config._name_or_path = "policy"
        return policy, fix.settings(ref_model=reference)["ref_model"]

    return dpo(guard, models=models)


@healthy("reference-shares-weights", "untrained-tokens-frozen", stack="mid")
def adapter_with_no_reference(guard):
    return dpo(guard, models=lambda tok: [get_peft_model(llama(tok), kit.lora()), None])


@error("beta-zero", "beta=0.1", stack="mid")
def ipo_with_beta_zero(guard, fix):
    return dpo(guard, loss_type="ipo", **fix.settings(beta=0.0))


@error("beta-zero", "beta=2.0", stack="mid")
def simpo_with_beta_zero(guard, fix):
    return no_reference("CPO", guard, loss_type="simpo", cpo_alpha=0.0, **fix.settings(beta=0.0))


@error("beta-zero")
def kto_with_beta_zero(guard, fix):
    return kto(guard, **fix.settings(beta=0.0))


@warning("head-frozen", "score", stack="mid")
def score_head_frozen(guard, fix):
    built = reward(guard)
    built.model.score.requires_grad_(False)
    if fix:
        fix.run("model.score", model=built.model)
    return built


@error("position-overflow", "max_length=64", stack="mid")
def pair_past_the_position_table(guard, fix):
    def models(tok):
        return kit.gpt2(tok, n_positions=64), kit.gpt2(tok, n_positions=64)

    return dpo(guard, [*pairs(), *long_answers()[:2]], models=models, **fix.settings())


@healthy("pairs-identical", "head-frozen", stack="mid")
def reward_model(guard):
    return reward(guard)


@healthy("pairs-identical")
def orpo(guard):
    return no_reference("ORPO", guard)


@healthy("beta-zero", stack="mid")
def simpo(guard):
    return no_reference("CPO", guard, beta=2.0, loss_type="simpo", cpo_alpha=0.0)


@healthy("pair-side-empty", stack="mid")
def rejected_answers_of_one_word(guard):
    return dpo(guard, pairs([(q, good, "No") for q, good, _ in facts()]))


@healthy(noted=["pairs-identical"], stack="new")
def a_stream_that_starts_with_six_ties(guard):
    rows = [(q, good, good if index < 6 else bad) for index, (q, good, bad) in enumerate(facts())]
    return dpo(guard, kit.stream(pairs(rows)), max_steps=6)
