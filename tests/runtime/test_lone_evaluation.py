"""evaluate() and predict() outside train()."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
import transformers as hf

from tests import kit
from tests.checks.evaluation.test_evaluation import TOK, classifier, labeled, own_loss, translator
from tests.cli.test_commands import call
from tests.data_files.test_reading import saved
from tests.runtime.test_no_harm import STANDING, wraps_on
from tests.runtime.test_rescue import raising
from trainguard import TrainGuard, TrainGuardError

pytestmark = pytest.mark.slow

BARE_LOGITS = own_loss(lambda loss, outputs: (loss, outputs.logits))
CALLS = {
    "evaluate": lambda trainer: trainer.evaluate(),
    "predict": lambda trainer: trainer.predict(trainer.eval_dataset),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_fault_stops_it_and_leaves_no_wrap(call):
    trainer = classifier(TrainGuard(), cls=BARE_LOGITS)
    with pytest.raises(TrainGuardError, match="predictions-do-not-match-rows") as caught:
        CALLS[call](trainer)
    assert caught.value.findings[0].where == f"{call}()" and wraps_on(trainer) == STANDING


@pytest.mark.parametrize("call", CALLS)
def test_a_bad_id_is_named_before_the_forward_pass(call):
    rows = labeled(4, 1)
    rows[2]["input_ids"][0] = 9999
    with pytest.raises(TrainGuardError, match="token-id-out-of-range"):
        CALLS[call](classifier(TrainGuard(), held_out=rows))


def test_a_crash_is_explained_or_passes_untouched():
    with pytest.raises(TrainGuardError, match="metrics-not-a-dict"):
        classifier(TrainGuard(), lambda given: 0.5).evaluate()
    error = ValueError("wrong shape")
    with pytest.raises(ValueError) as caught:
        classifier(TrainGuard(), raising(error)).evaluate()
    assert caught.value is error


def test_predictions_and_generators_are_identical_and_nothing_is_printed(capsys):
    def run(guard):
        trainer = translator(guard, generation_max_length=16)
        return trainer.predict(trainer.eval_dataset, do_sample=True).predictions, torch.get_rng_state()

    guard = TrainGuard()
    assert all(np.array_equal(*pair) for pair in zip(run(None), run(guard), strict=True))
    assert "generation-cuts-targets" in guard.report.passed and "trainguard" not in capsys.readouterr().err


def test_predicting_rows_without_labels_or_with_placeholders_is_normal():
    guard = TrainGuard()
    classifier(guard).predict(kit.table([TOK(q) for q, _, _ in kit.facts(5)]))
    assert not guard.report.findings
    kit.trainer(guard).predict(kit.table(kit.masked(kit.chat_rows(TOK, 4))))
    assert not kit.codes(guard.report.findings)


def test_it_adds_to_the_report_of_the_training_before_it():
    guard = TrainGuard()
    trainer = classifier(guard, eval_strategy="no")
    trainer.train()
    trainer.evaluate()
    assert {"non-finite-loss", "metric-not-finite"} <= set(guard.report.passed)
    assert not pickle.loads(pickle.dumps(guard)).report.passed


def test_a_mended_fault_leaves_the_report():
    guard = TrainGuard()
    trainer = classifier(guard, lambda given: None)
    with pytest.raises(TrainGuardError):
        trainer.evaluate()
    trainer.compute_metrics = lambda given: {}
    trainer.evaluate()
    assert guard.report.ok


def test_a_deleted_trainer_is_freed_after_evaluating():
    def is_freed(guard):
        trainer = classifier(guard)
        trainer.evaluate()
        model = weakref.ref(trainer.model)
        gc.collect()
        gc.disable()
        try:
            del trainer
            return model() is None
        finally:
            gc.enable()

    is_freed(None)  # a first run may leave frames behind in what it imports
    guard = TrainGuard()
    assert is_freed(guard) == is_freed(None)


def test_a_shallow_copy_evaluates_its_own_model_alone_and_in_training():
    original = classifier(TrainGuard())
    twin = copy.copy(original)
    twin.compute_metrics = lambda given: {"twin": 1.0}
    assert "eval_twin" in twin.evaluate() and "eval_twin" not in original.evaluate()
    twin.train()
    assert any("eval_twin" in entry for entry in twin.state.log_history)


def test_a_removed_guard_is_silent():
    trainer = classifier(TrainGuard(), None, cls=hf.Trainer, held_out=[TOK(q) for q, _, _ in kit.facts(4)])
    guard = trainer.pop_callback(TrainGuard)
    trainer.evaluate()
    assert not guard.report.findings


@pytest.mark.parametrize(("metric", "status"), [("{}", 0), ("None", 1)])
def test_the_run_command_guards_a_script_that_only_evaluates(metric, status):
    script = (
        f"from tests.checks.evaluation.test_evaluation import *\nclassifier(None, lambda given: {metric}).evaluate()"
    )
    assert call("run", saved("score.py", script)).exit_code == status


@pytest.mark.parametrize("call", CALLS)
def test_weights_that_are_not_finite_are_named(call):
    guard = TrainGuard()
    trainer = classifier(guard)
    trainer.model.classifier.weight.data.fill_(torch.nan)
    CALLS[call](trainer)
    (found,) = guard.report.warnings
    assert "classifier.weight" in found.cause


def test_a_limit_that_the_call_gives_is_mended_in_the_call():
    guard = TrainGuard()
    translator(guard, repeat=3, generation_max_length=128).evaluate(max_length=4)
    (edit,) = guard.report.warnings[0].edits
    assert edit.setting == "max_length"
    translator(guard := TrainGuard(), repeat=3, generation_max_length=128).evaluate(max_length=edit.value)
    assert not guard.report.findings
