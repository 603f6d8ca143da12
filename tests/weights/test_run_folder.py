"""Checkpoint folders that real runs wrote, read with no trainer."""

import os
from pathlib import Path

import pytest
import torch
from peft import get_peft_model
from safetensors.torch import load_file, save_file

from tests import kit
from trainguard.core.paths import UnreadableInput
from trainguard.hf.model.checkpoint_files import saved_arguments
from trainguard.weights import run_folder
from trainguard.weights.run_folder import CheckpointFolder, checkpoints_of, last_good_checkpoint

OUT = Path("out")


def run(**settings):
    kit.trainer(None, **{"save_strategy": "steps", "save_steps": 4, "max_steps": 12, **settings}).train()
    return checkpoints_of(OUT)


def spoil(path, key, value=torch.nan):
    tensors = {name: one.clone() for name, one in load_file(path).items()}
    tensors[key].view(-1)[-1] = value
    save_file(tensors, path, metadata={"format": "pt"})


def test_checkpoints_are_listed_by_step():
    (OUT / "checkpoint-best").mkdir(parents=True)
    found = run()
    assert [one.step for one in found] == [one.state()["global_step"] for one in found] == [4, 8, 12]
    assert all(one.has_optimizer_state and one.is_finite() and not one.other_tensor_files() for one in found)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_one_bad_value_in_the_last_chunk_is_found(value, monkeypatch):
    monkeypatch.setattr(run_folder, "_VALUES_AT_A_TIME", 112)
    *_, before, last = run()
    spoil(last.path / "model.safetensors", "lm_head.weight", value)
    assert last.first_non_finite() == "lm_head.weight"
    assert last_good_checkpoint(OUT) == before
    assert last_good_checkpoint(OUT, except_for=["lm_head.weight"]) == last
    assert last_good_checkpoint(OUT, up_to_step=3) is None


@pytest.mark.parametrize("name", ["model.safetensors", "trainer_state.json"])
def test_a_cut_file_is_named_and_not_called_good(name):
    *_, before, last = run()
    os.truncate(last.path / name, (last.path / name).stat().st_size // 2)
    with pytest.raises(UnreadableInput, match=f"{name}: the file is cut or damaged"):
        last.state(), last.first_non_finite()
    assert last_good_checkpoint(OUT) == before


def test_shards_are_read_and_a_missing_one_is_named():
    model = kit.llama(kit.tokenizer()).bfloat16()
    model.save_pretrained("model", max_shard_size="10KB")
    folder = CheckpointFolder(Path("model"))
    assert folder.tensors().shapes == {key: tuple(one.shape) for key, one in model.state_dict().items()}
    assert folder.first_non_finite() is None
    folder.weight_files()[1].unlink()
    with pytest.raises(UnreadableInput, match=r"00002-of-.*no such file"):
        folder.first_non_finite()


def test_each_adapter_is_read():
    model = get_peft_model(kit.llama(kit.tokenizer()), kit.lora())
    model.add_adapter("second", kit.lora())
    model.save_pretrained("adapters")
    key = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"
    spoil("adapters/second/adapter_model.safetensors", key)
    assert CheckpointFolder(Path("adapters")).first_non_finite() == f"second/{key}"


def test_scalars_integers_and_empty_tensors_are_read():
    save_file(
        {"count": torch.tensor(3), "empty": torch.ones(0, 2), "scale": torch.tensor(torch.nan)}, "model.safetensors"
    )
    assert CheckpointFolder(Path()).first_non_finite() == "scale"


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


def pickle_the_weights(folder, **others):
    (path,) = folder.weight_files()
    name = "adapter_model.bin" if folder.holds_adapter else "pytorch_model.bin"
    torch.save({**load_file(path), **others}, folder.path / name)
    path.unlink()
    return folder.path / name


@pytest.mark.parametrize("has_adapter", [False, True])
def test_bin_checkpoints_are_told_good_bad_and_cut(has_adapter):
    model = kit.llama(kit.tokenizer())
    good, bad, cut = run(model=get_peft_model(model, kit.lora()) if has_adapter else model)
    pickle_the_weights(good)
    pickle_the_weights(bad, scale=torch.tensor(torch.nan))
    os.truncate(path := pickle_the_weights(cut), 100)
    assert bad.first_non_finite() == "scale" and [one.path for one in cut.damage()] == [path]
    assert last_good_checkpoint(OUT) == good


def test_a_pickle_with_code_in_it_is_not_run_and_not_called_bad():
    (folder,) = run(max_steps=4)
    pickle_the_weights(folder, extra=MakesAFolder())
    assert folder.is_whole and folder.is_finite() is None and not Path("made").exists()


def test_a_value_that_spells_a_setting_is_not_taken_for_it():
    run(max_steps=4, output_dir="seed", run_name="learning_rate", seed=7)
    assert saved_arguments(Path("seed/checkpoint-4"), ["seed", "learning_rate"]) == {"seed": 7, "learning_rate": 1e-3}


def test_the_saved_arguments_are_read():
    wanted = {"learning_rate": 3e-4, "gradient_accumulation_steps": 2, "data_seed": None, "seed": 70_000}
    (first,) = run(max_steps=4, **wanted)
    found = saved_arguments(first.path, [*wanted, "num_processes", "lr_scheduler_type", "no_such_setting"])
    assert found == {**wanted, "num_processes": 1}


def test_reading_the_arguments_runs_none_of_their_code():
    torch.save({"extra": MakesAFolder(), "seed": 1}, "training_args.bin")
    assert saved_arguments(Path(), ["seed"]) == {"seed": 1}
    assert not Path("made").exists()
    os.truncate("training_args.bin", 50)
    assert saved_arguments(Path(), ["seed"]) == {}
