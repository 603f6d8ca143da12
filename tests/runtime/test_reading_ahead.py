"""Batches are judged on the host, and the first of each step while the step before it runs."""

import weakref
from types import SimpleNamespace

import pytest
import torch
import transformers as hf

from tests import kit, media_kit
from tests.device_kit import Device, OnHost, collating_on_host
from trainguard import RowFacts, TrainGuard, TrainGuardError, check
from trainguard.scan.media import targets
from trainguard.scan.rows import batch

pytestmark = [kit.needs("mid"), pytest.mark.usefixtures("own_checks"), pytest.mark.slow]
TOK = kit.tokenizer()
PAD = hf.DataCollatorForSeq2Seq(TOK)


def judged_and_trained(make_trainer, **train_options):
    """Assert that the batches judged are those trained. Return the step that was in progress as each was judged."""
    judged, trained = [], []

    @check("notes-batches", batches=True)
    def notes_batches(rows: RowFacts):
        if rows.origin.detail.startswith("a batch of step"):
            ids = [rows.fetch(row).ids.values.tolist() for row in range(len(rows))]
            judged.append((rows.origin.detail, ids, trainer.state.global_step + 1))

    class Noting(hf.Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            if model.training:
                trained.append((f"a batch of step {self.state.global_step + 1}", inputs["input_ids"].tolist()))
            return super().compute_loss(model, inputs, *args, **kwargs)

    trainer = make_trainer(Noting)
    trainer.train(**train_options)
    assert [(place, ids) for place, ids, _ in judged] == trained
    return [step for _, _, step in judged]


def run(rows=None, **settings):
    return lambda cls: kit.trainer(TrainGuard(), rows, cls=cls, **{"max_steps": 6, **settings})


def test_each_batch_is_judged_once_and_from_step_3_during_the_step_before():
    assert judged_and_trained(run()) == [1, 2, 2, 3, 4, 5]


def test_only_the_first_micro_batch_of_a_step_is_on_the_host_early():
    assert judged_and_trained(run(max_steps=4, gradient_accumulation_steps=2)) == [1, 1, 2, 2, 2, 3, 3, 4]


def test_the_first_batch_of_an_epoch_is_judged_when_it_comes():
    assert judged_and_trained(run(kit.chat_rows(TOK, 7))) == [1, 2, 2, 3, 5, 5]


@pytest.mark.parametrize("workers", [{}, {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}])
@pytest.mark.parametrize("rows", [kit.table, kit.stream])
def test_a_resume_in_mid_epoch_is_followed(rows, workers):
    settings = {"save_strategy": "steps", "save_steps": 2, **workers}
    kit.trainer(None, rows(kit.chat_rows(TOK)), **settings).train()
    assert judged_and_trained(run(rows(kit.chat_rows(TOK)), **settings), resume_from_checkpoint=True) == [3, 4, 4, 5]


def test_a_callback_that_reads_the_loader_is_not_taken_for_the_loop():
    class Peeks(hf.TrainerCallback):
        def on_step_end(self, args, state, control, train_dataloader, **kwargs):
            list(train_dataloader)

    def make(cls):
        trainer = run()(cls)
        trainer.add_callback(Peeks())
        return trainer

    assert judged_and_trained(make) == [1, 2, 2, 3, 4, 5]


def test_a_batch_that_changes_on_its_way_to_the_device_is_judged_as_it_arrives():
    class Reversing(dict):
        def to(self, device, **options):
            return {name: one.flip(0) for name, one in self.items()}

    assert judged_and_trained(run(collator=lambda rows: Reversing(PAD(rows)))) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("is_dispatched", [False, True])
def test_a_collator_that_refills_its_buffers_has_each_batch_judged_as_it_is_trained(accumulation, is_dispatched):
    buffers = {name: torch.zeros(2, 64, dtype=torch.long) for name in ("input_ids", "attention_mask", "labels")}

    def refill(rows):
        return {name: buffers[name][:, -one.shape[1] :].copy_(one) for name, one in PAD(rows).items()}

    make = run(
        collator=collating_on_host(refill),
        gradient_accumulation_steps=accumulation,
        accelerator_config={"dispatch_batches": is_dispatched},
    )
    with Device():
        judged_and_trained(make)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.nested.nested_tensor([torch.ones(2)]),
        lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged),
        torch.eye(2).to_sparse,
        lambda: SimpleNamespace(shape=torch.ones(2)),
    ],
)
def test_an_unusual_value_in_a_batch_does_not_end_the_run(make):
    class WithGraph(hf.Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            del inputs["graph"]
            return super().compute_loss(model, inputs, *args, **kwargs)

    trainer = run(collator=lambda rows: {**PAD(rows), "graph": make()})(WithGraph)
    assert trainer.train().global_step == 6


def segmenter(side, collator=hf.default_data_collator, **settings):
    torch.manual_seed(0)
    images = torch.rand(16, 3, side, side) * 2 - 1
    rows = [{"pixel_values": image, "labels": (image[0] > 0).long()} for image in images]
    return media_kit.fit(TrainGuard(), media_kit.segformer(), rows, collator=collator, **settings)


@pytest.mark.parametrize(("side", "is_read_on_host"), [(16, True), (132, False)])
def test_large_masks_are_reduced_on_the_device_and_never_copied(monkeypatch, side, is_read_on_host):
    read_masks, to_host, on_host, copied = targets.read_masks, batch.to_host, [], []

    def noting_place(masks, plan):
        on_host.append(isinstance(masks, OnHost))
        return read_masks(masks, plan)

    def noting_names(values):
        copied.extend(values)
        return to_host(values)

    monkeypatch.setattr(targets, "read_masks", noting_place)
    monkeypatch.setattr(batch, "to_host", noting_names)
    with Device():
        segmenter(side, collating_on_host(hf.default_data_collator), max_steps=4).train()
    assert on_host[-4:] == [is_read_on_host] * 4 and "labels" not in copied


def test_the_hosts_copies_do_not_pile_up_while_gradients_accumulate():
    collate, drawn, alive = collating_on_host(hf.default_data_collator), [], []

    def noting(rows):
        made = collate(rows)
        drawn.append(weakref.ref(made["pixel_values"]))
        return made

    class Counts(hf.TrainerCallback):
        def on_pre_optimizer_step(self, *args, **kwargs):
            alive.append(sum(one() is not None for one in drawn))

    trainer = segmenter(16, noting, max_steps=1, per_device_train_batch_size=2, gradient_accumulation_steps=6)
    trainer.add_callback(Counts())
    with Device():
        trainer.train()
    # The batch that the loader has handed on last, and the one that it holds ready.
    assert alive == [2]


def with_bad_batch(guard, number, **settings):
    rows = kit.chat_rows(TOK)
    rows[2 * number - 1]["input_ids"][0] = len(TOK)
    return kit.trainer(guard, kit.OneShot(rows), as_table=False, max_steps=8, **settings)


def test_a_fault_that_is_found_ahead_waits_for_its_step():
    trainer, healthy = with_bad_batch(TrainGuard(), 5), with_bad_batch(None, 9)
    with pytest.raises(TrainGuardError, match="a batch of step 5"):
        trainer.train()
    healthy.add_callback(StopsAfter(4))
    healthy.train()
    assert kit.same_weights(kit.weights(trainer.model), kit.weights(healthy.model))


def test_a_fault_in_a_batch_that_is_never_trained_is_no_finding():
    trainer = with_bad_batch(guard := TrainGuard(), 5)
    trainer.add_callback(StopsAfter(4))
    trainer.train()
    assert not kit.codes(guard.report.findings)


class StopsAfter(hf.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop = state.global_step == self.step
