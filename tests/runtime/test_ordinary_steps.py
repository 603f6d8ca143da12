"""An ordinary step only confirms that it is like the earlier ones, and whatever is not is judged in full."""

import pytest
import torch
import transformers as hf

from tests import kit
from trainguard import RowFacts, StepFacts, TrainGuard, TrainGuardError, check
from trainguard.runtime.watchers import batches

TOK = kit.tokenizer()
LATE = 14
ROWS = [kit.row([9, 10 + index % 2, len(TOK) - 1], [20, 30 + index % 2, 2]) for index in range(64)]
CLASSES = [{"input_ids": row["input_ids"], "label": index % 2} for index, row in enumerate(ROWS)]
SCORES = [{**row, "label": row["label"] / 2} for row in CLASSES]


def causal(guard, rows=ROWS):
    return kit.trainer(guard, rows, max_steps=LATE + 1)


def classifier(guard, rows=CLASSES, **config):
    model, collator = kit.bert(TOK, **config), hf.DataCollatorWithPadding(TOK)
    return kit.trainer(guard, rows, model=model, collator=collator, max_steps=LATE + 1)


def scorer(guard):
    return classifier(guard, SCORES, num_labels=1)


def streamed(guard):
    return causal(guard, kit.stream(ROWS))


def changed_late(trainer, change):
    """The collator follows a rule for as long as it is probed. It makes each batch one step ahead."""
    collate = trainer.data_collator

    def collator(rows):
        batch = collate(rows)
        if trainer.state.global_step == LATE - 2:
            change(batch)
        return batch

    trainer.data_collator = collator
    return trainer


def setting(name, place, value):
    return lambda batch: batch[name].__setitem__(place, value)


def lengthen(batch):
    batch.update({name: value.repeat(1, 200) for name, value in batch.items() if value.ndim == 2})


@pytest.mark.parametrize(
    ("make", "change", "code"),
    [
        (causal, setting("input_ids", (1, 0), len(TOK)), "token-id-out-of-range"),
        (causal, setting("labels", (1, 1), -1), "ignore-value-wrong"),
        (classifier, setting("labels", 1, -1), "class-out-of-range"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (streamed, setting("input_ids", (1, 0), len(TOK)), "token-id-out-of-range"),
                (causal, setting("input_ids", (1, 0), -1), "token-id-out-of-range"),
                (causal, lambda batch: batch.update(labels=batch["labels"][:, 1:]), "labels-unrelated"),
                (classifier, setting("labels", 1, 2), "class-out-of-range"),
                (classifier, lengthen, "position-overflow"),
                (classifier, lambda batch: batch.update(labels=batch["labels"].float()), "label-type-mismatch"),
                (scorer, setting("labels", 0, torch.nan), "targets-not-finite"),
            ]
        ),
    ],
)
def test_a_late_fault_is_caught_before_its_forward_pass(make, change, code):
    trainer, passes = changed_late(make(TrainGuard()), change), []
    trainer.model.register_forward_hook(lambda *_: passes.append(1))
    with pytest.raises(TrainGuardError, match=f"a batch of step {LATE}") as stop:
        trainer.train()
    assert kit.codes(stop.value.findings) == [code] and len(passes) == LATE - 1


def test_a_late_batch_with_no_target_is_known_to_have_none():
    changed_late(causal(guard := TrainGuard()), lambda batch: batch["labels"].fill_(-100)).train()
    assert not kit.codes(guard.report.findings)
    assert "no-supervised-tokens" in [finding.code for finding in guard.report.findings]


@pytest.mark.parametrize("make", [causal, classifier])
def test_only_the_first_batches_of_a_regular_run_are_scanned(make, monkeypatch):
    places, scan = [], batches.facts_of_batch
    monkeypatch.setattr(batches, "facts_of_batch", lambda *given: places.append(given[2].detail) or scan(*given))
    make(TrainGuard()).train()
    assert places == [f"a batch of step {step}" for step in range(1, 9)]


@pytest.mark.usefixtures("own_checks")
def test_a_users_checks_see_every_batch_and_every_step():
    places, numbers = [], []

    @check("notes-batches", batches=True)
    def notes_batches(rows: RowFacts):
        places.append(rows.origin.detail)

    @check("notes-steps")
    def notes_steps(step: StepFacts):
        numbers.append(step.number)

    causal(TrainGuard()).train()
    assert numbers == [*range(1, LATE + 2), LATE + 1]
    assert [place for place in places if "of step" in place] == [f"a batch of step {step}" for step in numbers[:-1]]
