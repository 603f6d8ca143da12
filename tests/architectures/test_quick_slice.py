"""The part of the sweep that runs with the suite: one of each common kind, and every model type that a table names."""

import pytest

from tests import kit
from tests.architectures import tiny, trials
from trainguard.hf.model import conventions, packing, positions, task

pytestmark = [kit.needs("new"), pytest.mark.slow]

# Each table, under the trial that would show an entry to be wrong.
_TABLES = {
    trials.healthy: conventions.PREFIX_MODELS | conventions.CAUSAL_WHEN_EAGER,
    trials.wrong_labels: conventions.DO_NOT_SHIFT | conventions.ENCODERS_WITH_NO_MASKED_HEAD | task.CAUSAL_OR_MASKED,
    trials.long_rows: positions.LIMIT_IN_CONFIG.keys() | positions.SKIP_PADDING,
    trials.packing: packing.RECURRENT
    | packing.MASK_IGNORES_POSITIONS
    | packing.NEED_TEXT_POSITIONS
    | packing.OBEY_OUTER_CACHE_SETTING,
}
# CPM-Ant is never causal, tests/hf/test_model.py measures ProphetNet, and transformers has dropped the rest.
_CANNOT_BE_TRIED = {"cpmant", "prophetnet", "speech_to_text_2", "xlm-prophetnet"}
# Types whose text stack is built only inside another model.
_BUILT_INSIDE = {
    "cosmos3_edge_text": "cosmos3_edge",
    "ernie4_5_vl_moe_text": "ernie4_5_vl_moe",
    "glm4v_moe_text": "glm4v_moe",
    "glm4v_text": "glm4v",
    "glm_ocr_text": "glm_ocr",
    "kosmos_2_5_text_model": "kosmos-2.5",
    "paddleocr_vl_text": "paddleocr_vl",
    "qwen2_5_vl_text": "qwen2_5_vl",
    "qwen2_vl_text": "qwen2_vl",
}
_ONE_OF_EACH_KIND = [
    "causal/llama",
    "causal/ctrl",
    "causal/mamba",
    "causal/lfm2",
    "seq2seq/t5",
    "seq2seq/prophetnet",
    "image-text/llava",
    "masked/ibert",
    "masked/xlm",
    "masked/nystromformer",
    "classes/tapas",
    "tags/roberta",
]
_ARCHITECTURES = {str(one): one for one in tiny.architectures()}


def assert_guard_agrees(architecture, only=None):
    results = trials.run_trials(architecture, only)
    failed = [result for result in results if result.verdict not in (trials.Verdict.QUIET, trials.Verdict.CAUGHT)]
    assert results
    assert not failed


@pytest.mark.parametrize("name", _ONE_OF_EACH_KIND)
def test_every_trial(name):
    assert_guard_agrees(_ARCHITECTURES[name])


@pytest.mark.parametrize(
    ("trial", "model_type"),
    [(trial, model_type) for trial, types in _TABLES.items() for model_type in sorted(types - _CANNOT_BE_TRIED)],
)
def test_table_entry(trial, model_type):
    outer_type = _BUILT_INSIDE.get(model_type, model_type)
    assert_guard_agrees(next(one for one in _ARCHITECTURES.values() if one.model_type == outer_type), trial)
