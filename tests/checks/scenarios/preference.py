import importlib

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


def no_reference(name, guard, rows=None, **settings):
    module = importlib.import_module(f"trl.experimental.{name.lower()}") if kit.STACK == "new" else trl
    settings.update({} if kit.STACK == "new" else {"max_prompt_length": 128})
    cls, config = getattr(module, f"{name}Trainer"), getattr(module, f"{name}Config")
    return kit.with_reference(cls, config, guard, rows or pairs(), models=lambda tok: [llama(tok)], **settings)


def same_opening():
    return pairs([(q, FILLER + good, FILLER + bad) for q, good, bad in facts()])


def desirable_prompts_are_long():
    return [{**one, "prompt": FILLER * one["label"] + one["prompt"]} for one in kto_rows()]


@error("kto-one-class", "no undesirable rows", stack="mid")
def all_desirable(guard):
    return kto(guard, kto_rows(lambda index: True))


@error("kto-one-class", "no desirable rows", "before preparation")
def all_undesirable_in_the_guarded_trainer(guard):
    return kto(guard, kto_rows(lambda index: False), GuardedKTOTrainer)


@error("kto-one-class", "max_length=48", stack="new")
def one_class_after_length_filtering(guard):
    return kto(guard, desirable_prompts_are_long(), max_length=48)


@warning("kto-one-class", "sample", stack="new")
def one_class_in_a_stream(guard):
    return kto(guard, kit.stream(kto_rows(lambda index: True)), max_steps=10)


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
    return kto(guard, kit.stream(sorted(kto_rows(), key=lambda one: one["label"])), max_steps=4)


@error("kto-labels-not-boolean", "is -1", '["label"] > 0', stack="mid")
def plus_and_minus_one(guard):
    return kto(guard, kto_rows(lambda index: 1 - 2 * (index % 2)))


@error("kto-labels-not-boolean", "a score")
def scores_as_labels(guard):
    return kto(guard, kto_rows(lambda index: index / 24), GuardedKTOTrainer)


@error("kto-labels-not-boolean", "None", "row 7")
def one_label_is_none(guard):
    return kto(guard, kto_rows(lambda index: None if index == 7 else index % 2 == 0), GuardedKTOTrainer)


@error("kto-labels-not-boolean", "a string", stack="new")
def streamed_words_as_labels(guard):
    return kto(guard, kit.stream(kto_rows(lambda index: "yes")))


@warning("kto-imbalance", "set undesirable_weight=6.12")
def seven_to_one(guard):
    return kto(guard, kto_rows(lambda index: index % 8 != 0))


@healthy("kto-imbalance")
def seven_to_one_with_the_advised_weight(guard):
    return kto(guard, kto_rows(lambda index: index % 8 != 0), undesirable_weight=6.12)


@warning("kto-zero-weight", "set desirable_weight=1")
def weight_of_zero(guard):
    return kto(guard, desirable_weight=0.0)


@warning("kto-contradictory-labels", "all 24 rows")
def each_completion_under_both_labels(guard):
    return kto(guard, [{**one, "label": label} for one in kto_rows(n=12) for label in (True, False)])


@error("token-id-out-of-range", "another model's")
def kto_with_a_smaller_table(guard):
    return kto(guard, models=lambda tok: [llama(tok, vocab_size=300), llama(tok, vocab_size=300)])


@error("pairs-identical", "all 24 pairs", stack="mid")
def rejected_copied_from_chosen(guard):
    return dpo(guard, pairs([(q, good, good) for q, good, _ in facts()]))


@error("pairs-identical", "sample", stack="new")
def rejected_copied_from_chosen_in_a_stream(guard):
    return dpo(guard, kit.stream(pairs([(q, good, good) for q, good, _ in facts()])), max_steps=4)


@warning("pairs-identical", "8 of 24 pairs", stack="mid")
def a_third_of_the_reward_pairs_are_equal(guard):
    return reward(guard, pairs([(q, good, bad if index % 3 else good) for index, (q, good, bad) in enumerate(facts())]))


@healthy("reference-shares-weights", "beta-zero", noted=["pairs-identical"], stack="mid")
def one_equal_pair_and_one_empty_side(guard):
    return dpo(guard, pairs([*facts(), ("Why?", "So.", "So."), ("How?", "Thus.", "")]))


@error("pairs-identical-after-truncation", "set max_length=", stack="mid")
def dpo_cut_before_the_sides_differ(guard):
    return dpo(guard, same_opening(), max_length=48, truncation_mode="keep_start")


@error("pairs-identical-after-truncation", "set max_length=", stack="new")
def orpo_cut_before_the_sides_differ(guard):
    return no_reference("ORPO", guard, same_opening(), max_length=48)


@healthy("pairs-identical-after-truncation", stack="mid")
def long_shared_opening_that_fits(guard):
    return dpo(guard, same_opening())


@warning("pair-side-empty", "the rejected answer", stack="mid")
def rejected_is_blank(guard):
    return dpo(guard, pairs([(q, good, "") for q, good, _ in facts()]))


@warning("pair-side-empty", "the chosen answer", stack="mid")
def chosen_is_blank_for_a_reward_model(guard):
    return reward(guard, pairs([(q, "", bad) for q, _, bad in facts()]))


@error("rows-dropped", "all 24 rows", "set max_length=", stack="new")
def dpo_drops_every_row(guard):
    return dpo(guard, max_length=4)


@error("rows-dropped", "set max_length=", stack="new")
def cpo_drops_every_row(guard):
    return no_reference("CPO", guard, max_length=4)


@warning("rows-dropped", "12 of 24 rows", "longer than max_length=64", stack="mid")
def reward_trainer_drops_long_pairs(guard):
    return reward(
        guard, pairs([(FILLER * (index % 2) + q, *both) for index, (q, *both) in enumerate(facts())]), max_length=64
    )


@warning("rows-dropped", "8 of 24 rows", "set max_length=", stack="new")
def guarded_kto_counts_its_dropped_rows(guard):
    rows = [{**one, "prompt": FILLER * (index < 8) + one["prompt"]} for index, one in enumerate(kto_rows())]
    return kto(guard, rows, GuardedKTOTrainer, max_length=64)


@error("reference-shares-weights", "ref_model=None", stack="mid")
def reference_on_the_policys_tensors(guard):
    def models(tok):
        policy, reference = llama(tok), llama(tok)
        reference.load_state_dict(policy.state_dict(), assign=True)
        return policy, reference

    return dpo(guard, models=models)


@healthy("reference-shares-weights", "untrained-tokens-frozen", stack="mid")
def adapter_with_no_reference(guard):
    return dpo(guard, models=lambda tok: [get_peft_model(llama(tok), kit.lora()), None])


@error("beta-zero", "beta=0.1", stack="mid")
def ipo_with_beta_zero(guard):
    return dpo(guard, beta=0.0, loss_type="ipo")


@error("beta-zero", "beta=2.0", stack="mid")
def simpo_with_beta_zero(guard):
    return no_reference("CPO", guard, beta=0.0, loss_type="simpo", cpo_alpha=0.0)


@error("beta-zero")
def kto_with_beta_zero(guard):
    return kto(guard, beta=0.0)


@warning("head-frozen", "score", stack="mid")
def score_head_frozen(guard):
    built = reward(guard)
    built.model.score.requires_grad_(False)
    return built


@error("position-overflow", "max_length=64", stack="mid")
def pair_past_the_position_table(guard):
    return dpo(guard, same_opening(), models=lambda tok: [kit.gpt2(tok, n_positions=64), kit.gpt2(tok, n_positions=64)])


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
