"""What the guard foresees of a save is what the libraries then do, and looking changes nothing."""

import copy
import json
import socket
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from peft import PeftModel, get_peft_model

from tests import kit
from tests.checks.pretrained.test_checkpoints import saved
from tests.checks.resume import test_resuming as resuming
from tests.checks.saving.test_saving import SAVING, Plain, llama, saving, with_unfrozen
from trainguard import TrainGuard, audit

IDS = torch.tensor([[7, 30, 200, 41]])


def changed(model, change):
    change(model)
    return model


def tie_two_layers(model):
    mlp = model.model.layers[0].mlp
    mlp.up_proj.weight = mlp.gate_proj.weight


def transpose_a_weight(model):
    weight = next(one for name, one in model.named_parameters() if one.requires_grad and "q_proj" in name)
    weight.data = weight.data.T.contiguous().T


MODELS = {
    "tied": lambda: llama(tie_word_embeddings=True),
    "t5": lambda: kit.t5(kit.tokenizer()),
    "masked": lambda: kit.bert(kit.tokenizer(), hf.BertForMaskedLM),
    "tied-in-a-plain-module": lambda: Plain(llama(tie_word_embeddings=True)),
    "tied-by-hand": lambda: changed(llama(), tie_two_layers),
    "head-tied-by-hand": lambda: changed(llama(), lambda m: setattr(m.lm_head, "weight", m.model.embed_tokens.weight)),
    "tied-under-peft": lambda: get_peft_model(changed(llama(), tie_two_layers), kit.lora()),
    "transposed": lambda: changed(llama(), transpose_a_weight),
    "transposed-adapter": lambda: changed(get_peft_model(llama(), kit.lora()), transpose_a_weight),
    "transposed-in-a-plain-module": lambda: Plain(changed(llama(), transpose_a_weight)),
    "temperature": lambda: changed(llama(), lambda m: setattr(m.generation_config, "temperature", 0.5)),
    "temperature-in-the-config": lambda: changed(llama(), lambda m: setattr(m.config, "temperature", 0.5)),
    "length-in-the-config": lambda: changed(llama(), lambda m: setattr(m.config, "max_length", 64)),
    "array-in-the-config": lambda: changed(llama(), lambda m: setattr(m.config, "weights", np.ones(2))),
}


def finding_of(trainer, code):
    return next((one for one in audit(trainer).findings if one.code == code), None)


@pytest.mark.filterwarnings("always::UserWarning")
@pytest.mark.parametrize("name", MODELS)
def test_a_crash_is_foreseen_exactly_where_the_save_raises(name):
    trainer = saving(None, MODELS[name]())
    is_foreseen = any(one.code.endswith("-not-saveable") for one in audit(trainer).errors)
    try:
        trainer.save_model()
    except (ValueError, TypeError, RuntimeError):
        assert is_foreseen
    else:
        assert not is_foreseen


def logits(model):
    return model.eval()(IDS).logits.detach()


def test_the_modules_to_save_of_the_fix_bring_back_the_trained_model():
    (edit,) = finding_of(saving(None, with_unfrozen("norm")), "trained-weights-not-saved").edits
    guard = TrainGuard()
    trainer = saving(guard, get_peft_model(llama(), kit.lora(**{edit.setting: edit.value})), learning_rate=0.1)
    trainer.train()
    assert not kit.codes(guard.report.findings)
    assert torch.equal(logits(trainer.model), logits(PeftModel.from_pretrained(llama(), "out/checkpoint-2")))


def test_a_fix_names_one_layer_in_full():
    model = with_unfrozen("1.input_layernorm", llama(num_hidden_layers=2))
    (edit,) = finding_of(saving(None, model), "trained-weights-not-saved").edits
    assert edit.value == ["model.layers.1.input_layernorm"]


@pytest.mark.parametrize(
    "lora",
    [
        {},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"modules_to_save": ["lm_head"]},
        {"target_modules": ["lm_head"], "modules_to_save": ["embed_tokens"]},
    ],
    ids=str,
)
def test_a_merge_is_doubted_exactly_where_it_changes_the_model(lora):
    model = get_peft_model(llama(tie_word_embeddings=True), kit.lora(**lora))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    finding, trained = finding_of(saving(None, model), "merge-changes-tied-weights"), logits(model)
    model.merge_and_unload().save_pretrained("merged")
    is_kept = torch.allclose(trained, logits(hf.LlamaForCausalLM.from_pretrained("merged")), atol=1e-4)
    assert is_kept == (finding is None)


def test_a_head_untied_by_hand_is_doubted_exactly_where_the_loader_ties_it_again():
    model = llama(tie_word_embeddings=True)
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    finding = finding_of(saving(None, model), "model-differs-from-config")
    model.save_pretrained("model")
    assert torch.equal(logits(model), logits(hf.LlamaForCausalLM.from_pretrained("model"))) == (finding is None)


def test_looking_changes_no_config_and_writes_nothing():
    model, tok = llama(), kit.tokenizer()
    model.config.max_length = 64
    trainer = saving(None, model, tok=tok)

    def everything():
        files = sorted(Path().rglob("*"))
        return copy.deepcopy([vars(model.config), vars(model.generation_config), tok.init_kwargs, files])

    before, random_state = everything(), torch.get_rng_state()
    audit(trainer)
    assert everything() == before and torch.equal(torch.get_rng_state(), random_state)


def test_a_guarded_run_writes_the_same_checkpoint():
    folder = saved(llama())
    for guard, output_dir in ((None, "plain"), (TrainGuard(), "guarded")):
        hf.set_seed(0)
        model = get_peft_model(hf.LlamaForCausalLM.from_pretrained(folder), kit.lora(lora_dropout=0.5))
        saving(guard, model, output_dir=output_dir, max_steps=4).train()
    for name in ("adapter_model.safetensors", "adapter_config.json", "tokenizer_config.json"):
        assert Path("plain/checkpoint-4", name).read_bytes() == Path("guarded/checkpoint-4", name).read_bytes()


def test_peft_is_not_left_to_ask_the_hub(monkeypatch):
    lookups = []

    def refuse(*args, **kwargs):
        lookups.append(args)
        raise OSError

    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr("peft.utils.save_and_load.check_file_exists_on_hf_hub", refuse)
    model = get_peft_model(llama(), kit.lora())
    model.peft_config["default"].base_model_name_or_path = "someone/model"
    assert "trained-weights-not-saved" in audit(saving(None, model)).passed
    assert not lookups and model.peft_config["default"].base_model_name_or_path == "someone/model"


def test_an_error_needs_a_checkpoint_that_will_really_be_written():
    model = changed(llama(), lambda m: setattr(m.config, "weights", np.ones(2)))
    guard = TrainGuard(fail_on="never")
    try:
        saving(guard, model, save_steps=500).train()
    except TypeError:
        assert guard.report.errors
    else:
        assert not guard.report.errors


@kit.needs("mid")
def test_a_new_batch_size_on_a_resume_is_named():
    resuming.first_run()
    guard = TrainGuard()
    resuming.resume(guard, per_device_train_batch_size=4)
    (finding,) = guard.report.warnings
    assert finding.code == ("resume-changes-data" if kit.has_stack("new") else "resume-overrides-setting")
    assert [str(edit) for edit in finding.edits] == ["per_device_train_batch_size=2"]


@kit.needs("mid")
def test_an_interval_written_into_the_state_applies():
    resuming.first_run()
    path = Path(resuming.CHECKPOINT, "trainer_state.json")
    path.write_text(json.dumps({**json.loads(path.read_text()), "save_steps": 1}))
    guard = TrainGuard()
    resuming.resume(guard, save_steps=1)
    assert not kit.codes(guard.report.findings) and Path("out/checkpoint-5").is_dir()


def test_the_names_of_the_users_fields_can_be_left_out():
    model = changed(llama(), lambda m: setattr(m.config, "secret_weights", np.ones(2)))
    report = audit(kit.trainer(TrainGuard(excerpts=False), model=model, **SAVING))
    assert report.errors and "secret" not in str(report)


@pytest.mark.parametrize(("save_strategy", "severity"), [("no", "warning"), ("steps", "error")])
def test_the_save_settings_decide_the_severity_and_the_script_does_not(save_strategy, severity):
    model = llama()
    model.model = torch.compile(model.model, backend="eager")
    trainer = saving(None, model, save_strategy=save_strategy)
    finding = finding_of(trainer, "saved-keys-wrong")
    model.save_pretrained("later")
    assert finding.severity == severity
