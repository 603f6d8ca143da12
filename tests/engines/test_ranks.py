"""Joining the ranks, stopping them together from inside a pass, sharing the scan, and nodes with disks of their own."""

import os
import time
from functools import partial
from pathlib import Path

import pytest
import torch.distributed as dist
import transformers as hf
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy

from tests import kit
from tests.engines.rig import ENGINES, fingerprint, on_ranks, train
from trainguard.scan.split_reader import SplitReader

TOK = kit.tokenizer()
PAD = hf.DataCollatorForSeq2Seq(TOK)


@pytest.fixture
def brief_connecting(monkeypatch):
    monkeypatch.setattr("trainguard.runtime.ranks._SECONDS_TO_CONNECT", 3)


@pytest.mark.usefixtures("brief_connecting")
@pytest.mark.parametrize("without", [{0}, {1}, {0, 1}], ids=str)
def test_where_gloo_cannot_connect_every_rank_knows_that_it_is_alone(without):
    def make(guard):
        if dist.get_rank() in without:
            os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
        return kit.trainer(guard)

    for rank in on_ranks(lambda: train(make)):
        assert (rank.step, rank.crash, rank.report.crashed) == (2, "", ())
        assert "gloo could not connect" in rank.skipped["ranks-stop-together"]


class SlowOnFirstRank(hf.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 1 and dist.get_rank() == 0:
            time.sleep(4.5)


@pytest.mark.usefixtures("brief_connecting")
def test_a_vote_outlasts_the_time_to_connect_and_an_unused_ddp_timeout():
    def make(guard):
        trainer = kit.trainer(guard, ddp_timeout=1, logging_steps=9)
        trainer.add_callback(SlowOnFirstRank())
        return trainer

    for rank in on_ranks(lambda: train(make)):
        assert (rank.step, rank.crash) == (2, "") and "ranks-stop-together" not in rank.skipped


@pytest.mark.usefixtures("brief_connecting")
def test_a_rank_that_begins_late_still_joins():
    class StartsATracker(hf.TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            time.sleep(7 * (dist.get_rank() == 0))

    def make(guard):
        trainer = kit.trainer(guard)
        trainer.callback_handler.callbacks.insert(0, StartsATracker())
        return trainer

    for rank in on_ranks(lambda: train(make)):
        assert (rank.step, rank.crash) == (2, "") and "ranks-stop-together" not in rank.skipped


class BadIdInStepThree:
    """On the second rank, in the ids and the labels. It behaves when a forked child runs it early."""

    def __init__(self):
        self.calls, self.process = 0, os.getpid()

    def __call__(self, rows):
        batch = PAD(rows)
        self.calls += os.getpid() == self.process
        if self.calls == 3 and dist.get_rank() == 1:
            batch["input_ids"][0, -1] = batch["labels"][0, -1] = 9999
        return batch


def own_loss_and_a_bad_id(guard, cls=None):
    return kit.trainer(
        guard, cls=cls or kit.loss_changed(lambda loss, _: loss), collator=BadIdInStepThree(), max_steps=4
    )


@pytest.mark.parametrize("engine", ENGINES)
def test_a_bad_id_under_an_own_loss_stops_all_ranks_with_a_checkpoint(engine):
    def saved_batch(_):
        return load_file("out/_trainguard/trainguard-stop-2/batch-rank1.safetensors")

    first, second = on_ranks(lambda: train(own_loss_and_a_bad_id, saved_batch), ENGINES[engine])
    assert str(first.stop) == str(second.stop) and "rank 1" in first.stop.findings[0].where
    assert (first.codes, first.step) == (["token-id-out-of-range"], 2) and first.stop.checkpoint.endswith(
        "checkpoint-2"
    )
    assert second.extra["input_ids"][0, -1] == second.extra["labels"][0, -1] == 9999


def test_such_a_step_is_skipped_on_all_ranks():
    first, second = on_ranks(lambda: train(own_loss_and_a_bad_id, fingerprint, skip_steps=1))
    assert (first.codes, first.step, first.stop) == (["token-id-out-of-range"], 4, None)
    assert first.extra[0] == second.extra[0] and "steps skipped: 3" in first.report.summary


def test_a_bad_id_that_stops_nothing_is_not_replaced(monkeypatch):
    monkeypatch.setattr("tests.engines.rig._LINGER_SECONDS", 0)
    _, second = on_ranks(lambda: train(own_loss_and_a_bad_id, fail_on="never", save_on_stop=False))
    assert second.crash.startswith("IndexError") and second.step == 2


class CopiesItsLabels(hf.Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        return super().compute_loss(model, {**inputs, "labels": inputs["labels"].clone()}, *args, **kwargs)


def test_a_loss_that_still_meets_the_bad_id_stops_that_rank_with_the_finding(monkeypatch):
    monkeypatch.setattr("tests.engines.rig._LINGER_SECONDS", 0)
    make = partial(own_loss_and_a_bad_id, cls=CopiesItsLabels)
    _, second = on_ranks(lambda: train(make, save_on_stop=False))
    assert kit.codes(second.stop.findings) == ["token-id-out-of-range"]


def test_only_the_first_rank_holds_the_scan_and_all_hear_its_finding():
    def play():
        joined, facts = [], SplitReader.facts
        SplitReader.facts = lambda reader, chunks: joined.append(len(chunks)) or facts(reader, chunks)
        rows = kit.chat_rows(TOK, 48)
        rows[41]["input_ids"][1] = 9999
        return train(partial(kit.trainer, rows=rows), lambda _: joined)

    ranks = on_ranks(play, size=3)
    assert [rank.extra for rank in ranks] == [[3], [], []]
    assert len({str(rank.stop) for rank in ranks}) == 1 and ranks[2].stop.findings[0].rows == (41,)
    assert ranks[2].stop.findings[0].where.endswith("every rank")


def on_each_node(guard, **settings):
    return kit.trainer(guard, max_steps=4, save_strategy="steps", **{"save_steps": 50, **settings})


def files(_):
    return {path.name for path in Path("out").glob("checkpoint-2/*")}


def test_nodes_with_folders_of_their_own_stop_together_and_resume():
    make = partial(on_each_node, save_on_each_node=True)

    def play():
        stop = train(partial(make, cls=kit.nan_at(3 * dist.get_rank()))).stop
        return stop.checkpoint, train(make, fingerprint, resume=stop.checkpoint)

    straight = on_ranks(lambda: train(make, fingerprint).extra[0], nodes=2)
    for (checkpoint, resumed), weights in zip(on_ranks(play, nodes=2), straight, strict=True):
        assert (checkpoint, resumed.codes, resumed.crash, resumed.extra[0]) == ("out/checkpoint-2", [], "", weights)


@pytest.mark.parametrize("engine", ["DDP", "ZeRO-3"])
def test_a_node_that_writes_no_model_names_the_first_nodes_checkpoint(engine):
    first, second = on_ranks(lambda: train(partial(on_each_node, cls=kit.nan_at(3)), files), ENGINES[engine], nodes=2)
    assert str(first.stop) == str(second.stop) and "incomplete" not in str(second.stop)
    assert "model.safetensors" in first.extra and "rng_state_1.pth" in second.extra


def test_nodes_with_folders_of_their_own_are_quiet_in_a_healthy_run():
    for rank in on_ranks(lambda: train(partial(on_each_node, save_steps=2), rehearse=True), nodes=2):
        assert (rank.codes, rank.crash, rank.report.crashed, rank.step) == ([], "", (), 4)


class IgnoresTheModelsLoss(hf.Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        logits = model(**inputs).logits
        return cross_entropy(logits[:, :-1].flatten(0, 1), inputs["labels"][:, 1:].flatten())


def test_an_output_that_ddp_gives_no_gradient_does_no_harm():
    for rank in on_ranks(
        lambda: train(partial(kit.trainer, cls=IgnoresTheModelsLoss, ddp_find_unused_parameters=True))
    ):
        assert (rank.codes, rank.crash, rank.report.crashed, rank.step) == ([], "", (), 2)


def test_a_classifiers_eval_loss_is_on_the_scale_of_its_baseline():
    def make(guard):
        rows = [{**TOK(question), "label": at % 2} for at, (question, _, _) in enumerate(kit.facts(32))]
        collator, evaluated = hf.DataCollatorWithPadding(TOK), {"eval_strategy": "steps", "eval_steps": 2}
        return kit.trainer(guard, rows[:16], model=kit.bert(TOK), collator=collator, held_out=rows[16:], **evaluated)

    loss = on_ranks(lambda: train(make))[0].report.scorecard["eval loss"]
    assert loss.end == pytest.approx(0.69, abs=0.05)


def test_a_short_last_batch_that_the_ranks_fill_up_stops_nothing():
    def collate(rows):
        assert len(rows) == 2
        return PAD(rows)

    def make(guard):
        return kit.trainer(guard, kit.chat_rows(TOK, 7), collator=collate, max_steps=4)

    for rank in on_ranks(lambda: train(make)):
        assert (rank.step, rank.crash) == (4, "")
