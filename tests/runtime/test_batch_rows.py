"""A finding in mid-run names the dataset's own rows, and its stop says how to go on."""

from pathlib import Path

import pytest
import torch
import transformers as hf

from tests import kit
from tests.checks.loss.test_own_code import Logging, with_segments
from tests.runtime.test_decision import with_bad_ids
from trainguard import TrainGuard, TrainGuardError

pytestmark = pytest.mark.slow

TOK = kit.tokenizer()
PAD = hf.DataCollatorForSeq2Seq(TOK)
EPOCHS = {"per_device_train_batch_size": 4, "max_steps": -1, "num_train_epochs": 2}


def lazy(rows):
    """A transform that opens a file for writing is not run early, so its faults show only in a batch."""

    def transform(batch):
        Path("transform.log").write_text("")
        return batch

    return kit.table(rows).with_transform(transform)


def stop_of(trainer, **options):
    with pytest.raises(TrainGuardError) as stop:
        trainer.train(**options)
    return stop.value


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"gradient_accumulation_steps": 4},
        {"dataloader_num_workers": 1, "dataloader_persistent_workers": True},
        {"cls": Logging},
    ],
    ids=["plain", "accumulation", "workers", "own code"],
)
@pytest.mark.parametrize("bad_row", [5, 17])
def test_a_bad_id_names_its_row(settings, bad_row):
    (finding,) = stop_of(kit.trainer(TrainGuard(), lazy(with_bad_ids(24, [bad_row])), **EPOCHS, **settings)).findings
    assert (finding.rows, finding.places) == ((bad_row,), (f"row {bad_row}",))


def test_a_collator_that_sorts_gives_all_rows_of_the_batch():
    def by_length(rows):
        return PAD(sorted(rows, key=lambda one: -len(one["input_ids"])))

    (finding,) = stop_of(kit.trainer(TrainGuard(), lazy(with_bad_ids(24, [17])), collator=by_length, **EPOCHS)).findings
    assert len(finding.rows) == 4 and 17 in finding.rows and finding.places[0].startswith("among row")


def test_a_stream_has_no_rows_to_name():
    (finding,) = stop_of(kit.trainer(TrainGuard(), kit.stream(with_bad_ids(24, [17])), max_steps=12)).findings
    assert finding.places == ("batch row 1",)


def test_a_callback_that_reads_the_loader_does_not_confuse_the_rows():
    class Peeking(hf.TrainerCallback):
        def on_step_end(self, args, state, control, train_dataloader, **kwargs):
            next(iter(train_dataloader.batch_sampler))

        on_epoch_begin = on_step_end

    trainer = kit.trainer(guard := TrainGuard(skip_steps=4), lazy(with_bad_ids(24, [5, 17])), **EPOCHS)
    trainer.add_callback(Peeking())
    trainer.train()
    assert sorted(guard.report.warnings[0].rows) == [5, 17]
    assert type(trainer.callback_handler.train_dataloader.batch_sampler) is torch.utils.data.BatchSampler


def images(guard, bad_rows, **settings):
    torch.manual_seed(0)
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    rows = [{"pixel_values": torch.rand(3, 16, 16), "labels": index % 2} for index in range(24)]
    for row in bad_rows:
        rows[row]["pixel_values"][0, 0, 0] = torch.nan
    args = kit.arguments(**{**EPOCHS, "num_train_epochs": 1, **settings})
    return hf.Trainer(hf.ResNetForImageClassification(config), args, train_dataset=rows, callbacks=[guard])


def test_an_input_that_is_not_finite_names_its_row_and_no_ignore():
    error = stop_of(images(TrainGuard(), [13]))
    assert error.findings[0].rows == (13,) and "ignore=" not in str(error)


def test_a_run_that_meets_three_bad_batches_finishes_and_lists_their_rows(capsys):
    guard = TrainGuard(skip_steps=3)
    trainer = images(guard, [2, 13, 20], per_device_train_batch_size=1)
    assert trainer.train().global_step == 24 and all(
        one.isfinite().all() for one in trainer.model.state_dict().values()
    )
    assert sorted(guard.report.warnings[0].rows) == [2, 13, 20]
    printed = capsys.readouterr().err
    assert all(f"at        row {row}\n" in printed for row in (2, 13, 20))


@kit.needs("mid")
def test_the_way_forward_that_a_stop_prints_works():
    settings = {"save_strategy": "steps", "save_steps": 50, "per_device_train_batch_size": 1}
    first = stop_of(images(TrainGuard(), [13], **settings))
    assert "TrainGuard(skip_steps=1)" in str(first)
    guard = TrainGuard(skip_steps=1)
    assert images(guard, [13], **settings).train(resume_from_checkpoint=first.checkpoint).global_step == 24
    assert guard.report.warnings[0].rows == (13,)


def test_skipping_is_not_offered_where_it_cannot_help():
    every_step = kit.loss_changed(lambda loss, step: loss * torch.nan)
    assert "will hardly help" in str(stop_of(kit.trainer(TrainGuard(skip_steps=3), cls=every_step, max_steps=6)))

    model = kit.llama(TOK)
    model.model.norm.weight.data[0] = torch.nan
    trainer = kit.trainer(TrainGuard(skip_steps=3), model=model)
    assert "skip_steps" not in str(stop_of(trainer)) and trainer.state.global_step == 0


def test_a_batch_that_only_a_lookup_gives_away_is_skipped_each_time():
    guard = TrainGuard(skip_steps=2)
    trainer = with_segments(guard, last=2)
    trainer.args.max_steps = 6
    assert trainer.train().global_step == 6
    assert kit.codes(guard.report.warnings) == ["lookup-out-of-range"] and 13 in guard.report.warnings[0].rows


@kit.needs("new")
def test_rows_keep_the_users_numbers_after_the_trainer_has_dropped_some():
    rows = [{"prompt": question, "completion": " " + answer} for question, answer, _ in kit.facts(24)]
    rows[2]["prompt"] = kit.FILLER * 2
    rows[17]["completion"] = " @"

    class Fragile(kit.trl.SFTTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            is_bad = (inputs["input_ids"] == kit.ids(TOK, " @")[-1]).any()
            return super().compute_loss(model, inputs, *args, **kwargs) * (torch.nan if is_bad else 1)

    trainer = kit.sft(TrainGuard(), rows, cls=Fragile, max_length=64, per_device_train_batch_size=1, max_steps=23)
    assert stop_of(trainer).findings[0].rows == (17,)


def test_a_lazy_transform_is_read_early_unless_steps_may_be_skipped():
    rows = kit.table(with_bad_ids(24, [17])).with_transform(dict)
    assert "before step 1" in stop_of(kit.trainer(TrainGuard(), rows, **EPOCHS)).findings[0].where
    assert kit.trainer(TrainGuard(skip_steps=2), rows, **EPOCHS).train().global_step == 12
