"""How often the guard waits for the device, counted on a stand-in for one."""

import pytest
import torch
import transformers as hf
from transformers.trainer_pt_utils import LayerWiseDummyOptimizer

from tests import kit, media_kit
from tests.checks.preference.test_rollouts import online
from tests.device_kit import Device, collating_on_host
from trainguard import TrainGuard, TrainGuardError, guard_generation

pytestmark = [kit.needs("mid"), pytest.mark.slow]
TOK = kit.tokenizer()
STEPS = 24
# Past the first 16 batches, and between two samples of the weights.
ORDINARY = (20, 21, 22, 23)
LONG = {"max_steps": STEPS, "learning_rate": 1e-5}


def waits_by_step(trainer):
    device, waits = Device(), {}

    class Counter(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            waits[state.global_step], device.waits = device.waits, []

    trainer.data_collator = collating_on_host(trainer.data_collator)
    trainer.add_callback(Counter())
    with device:
        trainer.train()
    return waits


def same_length_rows(count):
    """No batch is longer, or has a higher id, than the first: such a batch would be watched at the lookup."""
    return [kit.row([9, 10 + index % 300, len(TOK) - 1], [20, 30 + index % 2, 2]) for index in range(count)]


def classifier(guard):
    rows = [{"input_ids": row["input_ids"], "label": index % 2} for index, row in enumerate(same_length_rows(64))]
    return kit.trainer(guard, rows, model=kit.bert(TOK), collator=hf.DataCollatorWithPadding(TOK), **LONG)


def segmenter(guard):
    rows = [
        {
            "pixel_values": torch.tensor(image / 128 - 1).permute(2, 0, 1).float(),
            "labels": torch.tensor(image[..., 0] // 128).long(),
        }
        for image, _, _ in media_kit.scenes()
    ]
    return media_kit.fit(guard, media_kit.segformer(), rows * 5, **LONG)


def with_reward_model(guard):
    judge = kit.llama(TOK, hf.LlamaForSequenceClassification, num_labels=1)
    return online(
        guard, judge, per_device_train_batch_size=4, extra={"reward_processing_classes": kit.tokenizer()}, **LONG
    )


RUNS = {
    "causal": lambda guard: kit.trainer(guard, same_length_rows(64), **LONG),
    "accumulating": lambda guard: kit.trainer(guard, same_length_rows(160), gradient_accumulation_steps=3, **LONG),
    "no clipping": lambda guard: kit.trainer(guard, same_length_rows(64), max_grad_norm=0, **LONG),
    "stream": lambda guard: kit.trainer(guard, kit.stream(same_length_rows(64)), **LONG),
    "classifier": classifier,
    "LoRA": lambda guard: kit.sft(guard, extra={"peft_config": kit.lora()}, **LONG),
    "DPO": lambda guard: kit.dpo(guard, **LONG),
    "KTO": lambda guard: kit.kto(guard, **LONG),
    "segmentation": segmenter,
    "GRPO": lambda guard: online(guard, per_device_train_batch_size=4, **LONG),
    "GRPO with a reward model": with_reward_model,
}


@pytest.mark.parametrize("name", RUNS)
def test_an_ordinary_step_waits_once(name):
    waits = waits_by_step(RUNS[name](guard := TrainGuard()))
    assert not any(entry.crashed for entry in guard.report.skipped)
    assert [len(waits[step]) for step in ORDINARY] == [1] * len(ORDINARY), waits[ORDINARY[0]]


@pytest.mark.parametrize("name", ["causal", "LoRA"])
def test_a_stock_loss_is_watched_only_until_it_is_known(name):
    waits = waits_by_step(RUNS[name](TrainGuard()))
    assert len(waits[1]) > 2 and len(waits[15]) == 1


def test_a_loss_that_leaves_a_target_out_is_watched_until_its_kind_is_known():
    def without_stop_token(logits, labels, **_):
        targets = labels[:, 1:].masked_fill(labels[:, 1:] == TOK.eos_token_id, -100)
        return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), targets.flatten())

    model = kit.llama(TOK)
    model.loss_function = without_stop_token
    rows = [kit.chat_row(TOK, question, answer + kit.FILLER) for question, answer, _ in kit.facts()]
    kit.trainer(guard := TrainGuard(), rows, model=model, max_steps=4).train()
    assert kit.codes(guard.report.findings) == ["loss-skips-targets"]


@pytest.mark.parametrize("model", [kit.llama, kit.gpt2])
def test_generation_waits_three_times_however_long_it_is(model):
    model, prompt, waits = model(TOK), torch.tensor([[9, 8, 7]]), []
    for tokens in (2, 30):
        with guard_generation(model), Device() as device:
            model.generate(prompt, attention_mask=torch.ones_like(prompt), min_new_tokens=tokens, max_new_tokens=tokens)
        waits.append(len(device.waits))
    assert waits == [3, 3]


def step_inside_backward(trainer):
    """As Trainer sets up GaLore's layer-wise optimizers."""

    def step(weight):
        weight.data -= 1e-3 * weight.grad
        weight.grad = None

    trainer.optimizer = LayerWiseDummyOptimizer()
    trainer.lr_scheduler = hf.get_constant_schedule(trainer.optimizer)
    for weight in trainer.model.parameters():
        weight.register_post_accumulate_grad_hook(step)


@pytest.mark.parametrize("is_layer_wise", [False, True])
def test_bad_logits_in_a_rollout_stop_the_step_before_any_weight_changes(is_layer_wise):
    trainer = online(TrainGuard(), per_device_train_batch_size=4, max_steps=5)
    if is_layer_wise:
        step_inside_backward(trainer)
    weights = []

    class Overflow(hf.TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            if state.global_step == 2:
                weights.append(kit.weights(model))
                model.model.norm.register_forward_hook(lambda *given: given[2] * torch.nan)

    trainer.add_callback(Overflow())
    with pytest.raises(TrainGuardError, match=r"generate\(\) at step 3") as stop:
        trainer.train()
    assert kit.codes(stop.value.findings) == ["non-finite-logits"]
    assert kit.same_weights(weights[0], kit.weights(trainer.model))
