"""A hyperparameter search in the real Optuna."""

import os
from pathlib import Path

import pytest

pytest.importorskip("optuna")

import optuna

from tests import kit
from trainguard import Report, TrainGuard, TrainGuardError


def test_each_trial_has_its_own_report():
    tok = kit.tokenizer()
    trainer = kit.trainer(TrainGuard(), held_out=kit.chat_rows(tok, 4, seed=1))
    trainer.model_init = lambda: kit.llama(tok)
    trainer.hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_float("learning_rate", 1e-4, 1e-3)}, n_trials=2, backend="optuna"
    )
    assert sorted(os.listdir("out/_trainguard")) == [".gitignore", "run-0", "run-1"]
    first, second = (Report.load(f"out/_trainguard/run-{number}/report.json").run for number in range(2))
    assert first.outcome == second.outcome == "finished"
    assert first.settings["learning_rate"] != second.settings["learning_rate"]


def search(trainer, rates):
    """The state of each trial, which tries these learning rates in turn."""
    storage, tok = optuna.storages.InMemoryStorage(), kit.tokenizer()
    trainer.model_init = lambda: kit.llama(tok)
    trainer.eval_dataset = kit.table(kit.chat_rows(tok, 4, seed=1))

    def space(trial):
        return {"learning_rate": trial.suggest_float("learning_rate", rates[trial.number], rates[trial.number])}

    trainer.hyperparameter_search(space, n_trials=len(rates), backend="optuna", storage=storage, study_name="rates")
    return [trial.state.name for trial in optuna.load_study(study_name="rates", storage=storage).trials]


@pytest.mark.parametrize("added_later", [False, True])
def test_a_trial_that_is_stopped_is_pruned_and_the_search_goes_on(added_later, capsys):
    trainer = kit.trainer(None if added_later else TrainGuard(), max_steps=4)
    if added_later:
        trainer.add_callback(TrainGuard())
    assert search(trainer, [1e30, 0.0, 1e-3]) == ["PRUNED", "PRUNED", "COMPLETE"]
    assert "error[learning-rate-zero]" in capsys.readouterr().err
    assert Report.load("out/_trainguard/run-0/report.json").run.outcome == "stopped"
    assert not list(Path("out").rglob("*.safetensors"))


def test_a_fault_in_the_data_ends_the_whole_search():
    with pytest.raises(TrainGuardError, match="no row has a token to learn from"):
        search(kit.trainer(TrainGuard(), kit.masked(kit.chat_rows(kit.tokenizer()))), [1e-3, 1e-4])


def test_a_trial_that_optuna_prunes_writes_no_weights():
    def prune(loss, step):
        if step == 2:
            raise optuna.TrialPruned
        return loss

    with pytest.raises(optuna.TrialPruned):
        kit.trainer(TrainGuard(), cls=kit.loss_changed(prune)).train()
    assert not os.listdir("out")
