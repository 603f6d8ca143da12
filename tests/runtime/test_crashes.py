"""A crash is blamed only on what causes it. Any other passes as it is."""

import pytest
import torch
import transformers as hf

from tests import kit, media_kit
from tests.checks.loss.test_own_code import TakesNoLabels, WeighsRows, classify
from tests.checks.media.test_images import classify_wide
from trainguard import TrainGuard, TrainGuardError


def test_the_size_in_the_batch_is_not_blamed_when_the_trainer_makes_another():
    class Crops(kit.hf.Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            inputs = {**inputs, "pixel_values": inputs["pixel_values"][..., :8]}
            return super().compute_loss(model, inputs, *args, **kwargs)

    with pytest.raises(ValueError, match=r"Input image size \(16\*8\)"):
        classify_wide(TrainGuard(), cls=Crops).train()


def test_a_key_that_is_no_removed_column_passes():
    rows = [{**row, "source": "web"} for row in kit.chat_rows(kit.tokenizer())]
    with pytest.raises(KeyError, match="weight"):
        kit.trainer(TrainGuard(), rows, cls=WeighsRows).train()


def test_a_removed_columns_name_that_another_mapping_lacks_passes():
    class CountsLengths(hf.Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            counts = {}
            counts["length"] += inputs["input_ids"].shape[1]
            return super().compute_loss(model, inputs, *args, **kwargs)

    rows = [{**row, "length": 3} for row in kit.chat_rows(kit.tokenizer())]
    with pytest.raises(KeyError, match="length"):
        kit.trainer(TrainGuard(), rows, cls=CountsLengths).train()


def test_a_model_with_a_head_is_not_told_to_load_one():
    model = kit.bert(kit.tokenizer(), hf.BertForQuestionAnswering)
    with pytest.raises(ValueError, match="did not return a loss"):
        classify(TrainGuard(), model).train()


@pytest.mark.parametrize("cls", [hf.BertModel, TakesNoLabels])
def test_a_model_that_takes_no_labels_is_not_blamed_on_the_rows(cls):
    with pytest.raises(TrainGuardError, match="labels-missing") as stop:
        classify(TrainGuard(), kit.bert(kit.tokenizer(), cls)).train()
    assert "same batch" not in str(stop.value)


@kit.needs("new")
@pytest.mark.parametrize(
    ("with_head", "signal", "shape", "advice"),
    [
        (media_kit.vit, "pixel_values", (3, 16, 16), "AutoModelForImageClassification"),
        (media_kit.wav2vec2, "input_values", (800,), "AutoModelForCTC"),
    ],
)
def test_a_model_with_no_head_is_offered_one_for_its_input(with_head, signal, shape, advice):
    model = with_head().base_model
    rows = [{signal: torch.randn(shape), "labels": index % 2} for index in range(8)]
    with pytest.raises(TrainGuardError, match=f"has no head(?s:.*){advice}"):
        media_kit.fit(TrainGuard(), model, rows).train()
