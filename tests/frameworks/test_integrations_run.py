"""`trainguard run` around a hyperparameter search in the real Optuna."""

import json

import pytest

pytest.importorskip("optuna")

from tests.cli.test_commands import call
from tests.data_files.test_reading import saved

pytestmark = pytest.mark.slow

SEARCH = """
import sys
from tests import kit

tok, rates = kit.tokenizer(), iter(map(float, sys.argv[1:]))
trainer = kit.trainer(None, held_out=kit.chat_rows(tok, 4, seed=1), max_steps=4)
trainer.model_init = lambda: kit.llama(tok)

def space(trial):
    rate = next(rates)
    return {"learning_rate": trial.suggest_float("learning_rate", rate, rate)}

trainer.hyperparameter_search(space, n_trials=len(sys.argv) - 1, backend="optuna")
"""


@pytest.mark.parametrize(("rates", "has_result"), [([1e30, 1e-3, 1e30], True), ([1e30], False)])
def test_a_search_fails_only_if_every_trial_is_stopped(rates, has_result):
    result = call("run", "--json", saved("search.py", SEARCH), *rates)
    printed = json.loads(result.stdout)
    assert (result.exit_code == 0, printed["ok"], printed["stopped"]) == (has_result, has_result, False), result.stderr
    assert result.stderr.count("trainguard stopped it") == rates.count(1e30)
