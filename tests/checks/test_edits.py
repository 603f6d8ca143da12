"""A finding's edits, applied as data, make the run clean."""

import pytest
import transformers as hf

from tests import kit
from tests.checks.scenarios.classes import classify
from tests.checks.scenarios.evaluation import PICKS_THE_BEST, classifier, translator, wrapped
from tests.checks.scenarios.masking import long_prompts
from tests.checks.scenarios.rollouts import online
from trainguard import Edit, TrainGuard, audit

TOK = kit.tokenizer()


def case(build, stack="old", **settings):
    return pytest.param(build, settings, marks=kit.needs(stack), id=next(iter(settings)))


@pytest.mark.parametrize(
    ("build", "settings"),
    [
        case(lambda guard, **settings: kit.sft(guard, long_prompts(0.5), **settings), "mid", max_length=8),
        case(lambda guard, **config: classify(guard, lambda index: index % 4, **config), num_labels=2),
        case(
            lambda guard, **config: kit.trainer(guard, model=kit.bert(TOK, hf.BertLMHeadModel, **config)),
            is_decoder=False,
        ),
        case(kit.trainer, dataloader_drop_last=True, per_device_train_batch_size=64),
        case(kit.trainer, num_train_epochs=0, max_steps=-1),
        case(kit.trainer, warmup_steps=100),
        case(kit.kto, desirable_weight=5.0),
        case(kit.kto, beta=0.0),
        case(wrapped, label_names=None),
        case(lambda guard, **settings: translator(guard, repeat=3, **settings), generation_max_length=4),
        case(
            lambda guard, **settings: classifier(guard, metric_for_best_model="accuracy", **PICKS_THE_BEST, **settings),
            greater_is_better=False,
        ),
        case(online, "mid", top_k=1),
    ],
)
def test_the_edits_of_a_finding_fix_it(build, settings):
    finding = audit(build(None, **settings)).findings[0]
    assert finding.severity != "info" and finding.edits
    guard = TrainGuard()
    build(guard, **{**settings, **{edit.setting: edit.value for edit in finding.edits}}).train()
    assert not kit.codes(guard.report.findings)


def test_an_edit_reads_as_python_and_can_be_hashed():
    edit = Edit("eos_token_id", [3, 2])
    assert str(edit) == "eos_token_id=[3, 2]" and edit in {Edit("eos_token_id", [3, 2])}
