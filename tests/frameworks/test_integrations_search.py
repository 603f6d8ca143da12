"""A hyperparameter search in the real Optuna."""

import os

import pytest

pytest.importorskip("optuna")

from tests import kit
from trainguard import Report, TrainGuard


def test_each_trial_has_its_own_report():
    tok = kit.tokenizer()
    trainer = kit.trainer(TrainGuard(), held_out=kit.chat_rows(tok, 4, seed=1))
    trainer.model_init = lambda: kit.llama(tok)
    trainer.hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_float("learning_rate", 1e-4, 1e-3)}, n_trials=2, backend="optuna"
    )
    assert sorted(os.listdir("out/_trainguard")) == ["run-0", "run-1"]
    first, second = (Report.load(f"out/_trainguard/run-{number}/report.json").run for number in range(2))
    assert first.outcome == second.outcome == "finished"
    assert first.settings["learning_rate"] != second.settings["learning_rate"]
