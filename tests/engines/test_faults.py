"""The subjects' own faulty scenarios, played under each engine."""

import pytest

from tests import kit
from tests.checks.scenarios import all_scenarios
from tests.engines.rig import ENGINES, in_four_bits, on_ranks

SCENARIOS = {scenario.name: scenario for scenario in all_scenarios()}
# These train the default model, so they can be given a quantized one.
OF_ANY_MODEL = [
    "labels_shifted_by_hand",
    "shifted_labels_pass_through_an_override",
    "bad_id_passes_through_an_override",
    "nan_loss",
    "loss_multiplied_by_zero",
    "loss_not_reduced",
    "loss_rebuilt_as_a_new_tensor",
    "own_mean_loss_under_accumulation",
    "weight_decay_given_as_a_number_of_steps",
    "rate_so_low_that_updates_are_rounded_away",
]
OTHERS = [
    "more_classes_than_outputs",
    "infinite_gradient_under_a_finite_loss",
    "clipping_leaves_only_weight_decay",
    "adapter_zeroed_on_both_sides",
    "body_detached_from_the_loss",
    "frozen_model_in_sft",
    "layers_unfrozen_behind_the_optimizer",
    "bfloat16_at_a_tiny_rate",
    "ids_of_another_tokenizer",
    "saved_without_some_weights",
    "new_token_under_lora",
    "norms_unfrozen_by_hand",
    "layer_removed_by_hand",
    "own_save_forgets_the_head",
    "rejected_copied_from_chosen",
]
# DeepSpeed steps on a float32 copy, so there this is no fault.
HARMLESS = {("bfloat16_at_a_tiny_rate", "ZeRO-2"), ("bfloat16_at_a_tiny_rate", "ZeRO-3")}
# It refuses such a loss at once, so the first step's crash is named.
NAMED_EARLIER = {("loss_rebuilt_as_a_new_tensor", engine): "loss-detached" for engine in ("ZeRO-2", "ZeRO-3")}
SKIPPED = {("own_save_forgets_the_head", "FSDP1")}
# This scenario's own save cannot write FSDP2's tensors.
IMPOSSIBLE = {("own_save_forgets_the_head", "FSDP2")}
RUNS = [(name, engine) for name in (*OF_ANY_MODEL, *OTHERS) for engine in ENGINES if (name, engine) not in IMPOSSIBLE]


def report_of(name):
    return SCENARIOS[name].play(quiet=True)[0]


@pytest.mark.parametrize(("name", "engine"), RUNS)
def test_each_rank_names_the_fault_or_lists_its_check_as_skipped(name, engine):
    code = NAMED_EARLIER.get((name, engine), *SCENARIOS[name].codes)
    for report in on_ranks(lambda: report_of(name), ENGINES[engine]):
        assert not report.crashed
        assert kit.codes(report.findings) == ([] if (name, engine) in HARMLESS | SKIPPED else [code])
        assert (name, engine) not in SKIPPED or code in [entry.code for entry in report.skipped]


@pytest.mark.parametrize("name", OF_ANY_MODEL)
def test_the_fault_is_named_in_four_bits(name):
    def play():
        kit.llama = in_four_bits
        return report_of(name)

    (report,) = on_ranks(play, size=1)
    assert (kit.codes(report.findings), report.crashed) == (list(SCENARIOS[name].codes), ())
