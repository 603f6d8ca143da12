"""A framework is one profile."""

import pytest
import transformers as hf
import trl

import trainguard
from tests import kit
from trainguard import Task, TrainGuard, TrainGuardError
from trainguard.hf import frameworks
from trainguard.hf.frameworks.profile import Loss, Profile, SettingNames, TrainerKind


class HouseTrainer(hf.Trainer):
    """Stands for a framework's trainer, which shifts and truncates under its own names."""

    __module__ = "house.trainer"

    def compute_loss(self, model, inputs, *args, **kwargs):
        return super().compute_loss(model, {**inputs, "labels": inputs["labels"].clone()}, *args, **kwargs)

    compute_loss.__module__ = __module__


def test_a_profile_makes_a_trainer_known_and_names_its_settings(monkeypatch):
    kind = TrainerKind(loss=Loss.OF_MODEL, settings=SettingNames(max_length=("cutoff_len",)))
    monkeypatch.setattr(
        frameworks, "PROFILES", [*frameworks.PROFILES, Profile("House", r"house\.", {"HouseTrainer": kind})]
    )
    # Without its cache, which would carry the profile into other tests.
    monkeypatch.setattr(frameworks, "_framework_of_module", frameworks._framework_of_module.__wrapped__)
    rows = [{name: values[:9] for name, values in row.items()} for row in kit.chat_rows(kit.tokenizer())]
    trainer = kit.trainer(TrainGuard(), rows, cls=HouseTrainer)
    trainer.args.cutoff_len = 9
    with pytest.raises(TrainGuardError, match="end at cutoff_len=9"):
        trainer.train()
    assert not frameworks.overrides_of(trainer, "compute_loss")


def test_library_code_is_told_from_the_users():
    known = (hf.Trainer, hf.Trainer.compute_loss, trl.KTOTrainer, trainguard.GuardMixin, hf.default_data_collator)
    remote = type("Model", (), {"__module__": "transformers_modules.owner.modeling"})
    assert all(map(frameworks.is_library_code, known))
    assert not any(map(frameworks.is_library_code, (HouseTrainer, remote, kit.trainer, None)))


def test_a_subclass_is_of_its_parents_kind_unless_a_framework_defines_it():
    mine = type("Mine", (trl.KTOTrainer,), {"__module__": __name__})
    theirs = type("NewTrainer", (trl.KTOTrainer,), {"__module__": "trl.experimental.new"})
    assert [frameworks.kind_of(object.__new__(cls)).task for cls in (mine, theirs)] == [Task.KTO, Task.OTHER]
