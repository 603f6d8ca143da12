"""Slips between training and shipping that show in the weights, and right copies that must pass."""

import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from tests import kit
from tests.checks.scenarios import error, healthy, info, warning
from tests.checks.shipping import runs
from tests.checks.shipping.runs import TOK, adapted, base, edit, saved
from trainguard import verify

OF_WEIGHTS = (
    "shipped-untrained",
    "shipped-weights-new",
    "shipped-other-checkpoint",
    "shipped-update-scaled",
    "shipped-weights-differ",
    "shipped-update-rounded",
)


def judged(shipped):
    return verify(shipped, None if isinstance(shipped, str | Path) else TOK, run="out")


def codes(shipped):
    report = judged(shipped)
    assert not report.crashed, str(report)
    return kit.codes(report.findings)


def assert_passes(shipped):
    report = judged(shipped)
    assert not kit.codes(report.findings) and set(OF_WEIGHTS[:-1]) <= set(report.passed), str(report)
    return report


def with_noise(model, size):
    torch.manual_seed(1)
    for weight in model.parameters():
        weight.data += size * weight.abs().mean() * torch.randn_like(weight)
    return model


@healthy(*OF_WEIGHTS, "shipped-on-other-base", "shipped-files-damaged")
def a_right_merge_in_small_shards(guard):
    runs.lora()
    report = judged(saved(adapted().merge_and_unload(), max_shard_size="20KB"))
    assert report.figures["kept"] == pytest.approx(1, abs=1e-4)
    return report


@error("shipped-untrained", "get_peft_model")
def a_new_adapter_in_place_of_the_trained_one(guard, fix):
    runs.lora()
    if fix.says("PeftModel.from_pretrained(base, ADAPTER_FOLDER)"):
        return judged(adapted())
    return judged(peft.get_peft_model(base(), peft.LoraConfig.from_pretrained("final")).eval())


@error("shipped-untrained", "dropped without a merge")
def the_adapter_is_unloaded_and_not_merged(guard, fix):
    runs.lora()
    return judged(saved(adapted().merge_and_unload() if fix.says("merge_and_unload") else adapted().unload()))


@error("shipped-untrained", "a part of the training", "v_proj")
def a_layer_is_taken_out_of_the_adapters_config(guard):
    runs.lora()
    return judged(edit("final/adapter_config.json", target_modules=[n for n in runs.ALL_LINEAR if n != "v_proj"]))


@error("shipped-update-scaled", "twice", "200%")
def merged_twice(guard, fix):
    runs.lora()
    once = adapted().merge_and_unload()
    return judged(saved(once if fix.says("load the adapter once") else adapted(once).merge_and_unload()))


@warning("shipped-update-scaled", "0.50", "lora_alpha is 4, and was 8")
def lora_alpha_is_halved(guard):
    runs.lora()
    return judged(edit("final/adapter_config.json", lora_alpha=4))


@error("shipped-on-other-base", 'started from, "base"')
def the_adapter_is_on_another_base(guard, fix):
    runs.lora()
    return judged(adapted(base() if fix.says("load the adapter onto") else with_noise(base(), 0.05)))


@warning("shipped-other-checkpoint", "checkpoint-2", "step 6")
def an_earlier_checkpoint_is_merged(guard, fix):
    runs.lora()
    folder = "final" if fix.says("trainer.save_model") else "out/checkpoint-2"
    return judged(saved(adapted(folder=folder).merge_and_unload()))


@warning("shipped-update-rounded", "bfloat16")
def a_bfloat16_merge_rounds_a_small_update_away(guard, fix):
    runs.lora(5e-6)
    merged = adapted().merge_and_unload()
    return judged(saved(merged if fix.says("dtype=torch.float32") else merged.to(torch.bfloat16)))


@info("shipped-update-rounded", "bfloat16")
def a_bfloat16_merge_keeps_most_of_the_update(guard):
    runs.lora(2e-5)
    return judged(saved(adapted().merge_and_unload().to(torch.bfloat16)))


@error("shipped-weights-new", "classifier.weight")
def the_classifier_is_saved_without_its_head(guard, fix):
    runs.classifier()
    return judged("final" if fix.says("trainer.save_model") else saved(base("final", hf.AutoModel)))


@error("shipped-weights-new", "wrapper")
def the_state_dict_of_a_compiled_model(guard):
    runs.full()
    file = "final/model.safetensors"
    save_file({f"_orig_mod.{key}": tensor for key, tensor in load_file(file).items()}, file, {"format": "pt"})
    return judged("final")


@error("shipped-weights-differ", "another run")
def the_adapter_of_another_run(guard):
    runs.lora()
    torch.manual_seed(5)
    config = kit.lora(target_modules=runs.ALL_LINEAR, init_lora_weights=False)
    return judged(saved(peft.get_peft_model(base(), config)))


@error("shipped-weights-differ", "not finite")
def a_weight_has_overflowed(guard):
    runs.full()
    model = base("final")
    model.model.norm.weight.data[:] = torch.inf
    return judged(model)


@error("shipped-files-damaged", "no such file")
def a_shard_was_not_copied(guard):
    runs.full()
    next(Path(saved(base("final"), max_shard_size="50KB")).glob("model-00002*")).unlink()
    return judged("shipped")


def merged_in(dtype, times=1, folder="final"):
    model = base().to(dtype)
    for _ in range(times):
        model = adapted(model, folder).merge_and_unload()
    return saved(model)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("learning_rate", [1e-2, 2e-5])
def test_rounding_neither_hides_a_slip_nor_passes_for_one(dtype, learning_rate):
    runs.lora(learning_rate)
    assert_passes(merged_in(dtype))
    assert_passes(adapted().to(dtype))
    assert codes(merged_in(dtype, times=0)) == ["shipped-untrained"]
    assert codes(merged_in(dtype, times=2)) == ["shipped-update-scaled"]
    assert codes(merged_in(dtype, folder="out/checkpoint-2")) == ["shipped-other-checkpoint"]
    assert codes(adapted(with_noise(base(), 0.02).to(dtype)).merge_and_unload()) == ["shipped-on-other-base"]


def test_the_float32_master_weights_of_a_run_in_bfloat16():
    class KeepsMasterWeights(torch.optim.AdamW):
        """As DeepSpeed's optimizer does."""

        def step(self, closure=None):
            for weight, finer in zip(model.parameters(), master.parameters(), strict=True):
                weight.data.copy_(finer.data)
            super().step()
            for weight, finer in zip(model.parameters(), master.parameters(), strict=True):
                finer.data.copy_(weight.data)
                weight.data.copy_(weight.bfloat16())

    runs.save_base()
    model, master = base(), base()
    runs.fit(model, extra={"optimizers": (KeepsMasterWeights(model.parameters(), 1e-5), None)})
    for shipped in ("final", saved(master), master.half()):
        assert_passes(shipped)
    assert codes("base") == ["shipped-untrained"]


def test_an_adapter_is_judged_as_the_forward_pass_uses_it():
    runs.lora()
    model = adapted()
    before = kit.weights(model)
    assert_passes(model)
    assert kit.same_weights(before, kit.weights(model))
    with model.disable_adapter():
        assert "enable_adapter_layers" in judged(model).errors[0].fix
    model.add_adapter("other", kit.lora())
    model.set_adapter("other")
    assert 'set_adapter("default")' in judged(model.eval()).errors[0].fix
    model.set_adapter("default")
    model.merge_adapter()
    assert_passes(model)
    assert_passes(base("final").eval())


def test_an_adapters_folder_is_judged_on_the_base_that_it_names():
    runs.lora()
    assert "shipped-on-other-base" in assert_passes("final").passed
    saved(adapted().merge_and_unload(), folder="merged")
    assert codes(edit("final/adapter_config.json", base_model_name_or_path="merged")) == ["shipped-update-scaled"]
    report = assert_passes(edit("final/adapter_config.json", base_model_name_or_path="gone"))
    assert "is not on this machine" in {entry.code: entry.reason for entry in report.skipped}["shipped-on-other-base"]
    assert codes(edit("final/adapter_config.json", use_rslora=True)) == ["shipped-update-scaled"]


def test_keys_that_peft_would_pass_over():
    runs.lora()
    file = "final/adapter_model.safetensors"
    save_file({f"base_model.model.{key}": tensor for key, tensor in load_file(file).items()}, file)
    assert codes("final") == ["shipped-untrained"]


@kit.needs("new")
def test_a_merge_that_is_saved_beside_its_adapter_loads_it_twice():
    runs.lora()
    saved(adapted().merge_and_unload(), folder="final")
    assert codes("final") == codes(base("final")) == ["shipped-update-scaled"]


def test_a_full_fine_tune():
    runs.full()
    for shipped in ("final", "out/checkpoint-6", base("final"), saved(base("final").half())):
        assert_passes(shipped)
    assert codes("base") == ["shipped-untrained"]
    assert codes("out/checkpoint-4") == ["shipped-other-checkpoint"]
    assert codes(with_noise(base("final"), 0.1)) == ["shipped-weights-differ"]
    assert codes(saved(kit.llama(TOK, hidden_size=32, num_hidden_layers=1))) != []
    padded = base("final")
    padded.resize_token_embeddings(pad_to_multiple_of=64)
    assert_passes(saved(padded))


def test_a_classifiers_head_and_its_adapter_are_judged_apart():
    runs.classifier(True)

    def loaded():
        return base(
            cls=hf.AutoModelForSequenceClassification, id2label=runs.CLASSES, label2id=runs.by_name(runs.CLASSES)
        )

    for shipped in ("final", adapted(loaded()), saved(adapted(loaded()).merge_and_unload())):
        assert_passes(shipped)
    assert codes(adapted(loaded()).unload()) == ["shipped-untrained"]
    merged = adapted(loaded()).merge_and_unload()
    merged.classifier = torch.nn.Linear(16, 3)
    assert codes(merged) == ["shipped-weights-new"]
    file = "final/adapter_model.safetensors"
    save_file({key: tensor for key, tensor in load_file(file).items() if "lora" in key}, file)
    assert codes("final") == ["shipped-weights-new"]


TARGETS = {"target_modules": ["q_proj", "down_proj"], "task_type": "CAUSAL_LM"}
VARIANTS = {
    "DoRA": lambda: kit.lora(use_dora=True),
    "rsLoRA by layer": lambda: kit.lora(use_rslora=True, rank_pattern={"v_proj": 4}, alpha_pattern={"q_proj": 32}),
    "PiSSA": lambda: kit.lora(init_lora_weights="pissa"),
    "embeddings": lambda: kit.lora(target_modules=["embed_tokens", "lm_head", "q_proj"]),
    "modules_to_save": lambda: kit.lora(modules_to_save=["embed_tokens", "lm_head", "norm"]),
    "trainable tokens": lambda: kit.lora(trainable_token_indices=[2, 7]),
    "IA3": lambda: peft.IA3Config(**TARGETS, feedforward_modules=["down_proj"]),
    "LoHa": lambda: peft.LoHaConfig(**TARGETS, r=2),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_the_variants_of_lora(name):
    if name == "trainable tokens" and not hasattr(peft, "TrainableTokensConfig"):
        pytest.skip("this PEFT has none")
    runs.save_base()
    runs.fit(peft.get_peft_model(base(), VARIANTS[name]()), learning_rate=1e-2, save_strategy="steps", save_steps=3)
    for shipped in ("final", adapted(), saved(adapted().merge_and_unload()), merged_in(torch.float16)):
        assert assert_passes(shipped).figures["kept"] == pytest.approx(1, abs=0.02)
    assert codes("base") == ["shipped-untrained"]
    assert codes("out/checkpoint-3") == ["shipped-other-checkpoint"]
    for setting in ("use_dora", "use_rslora"):
        if getattr(VARIANTS[name](), setting, False):
            (finding,) = judged(edit("final/adapter_config.json", **{setting: False})).findings
            assert f"set {setting}=True" in finding.fix and ("scaled" in finding.code) == (setting == "use_rslora")
    assert codes(peft.get_peft_model(base(), VARIANTS[name]()).eval()) == ["shipped-untrained"]


@pytest.mark.slow
def test_gpt2s_transposed_layers_and_tied_head():
    runs.save_base(kit.gpt2(TOK))
    runs.fit(peft.get_peft_model(base(), kit.lora(target_modules=["c_attn", "c_proj"])), learning_rate=1e-2)
    for shipped in ("final", adapted(), saved(adapted().merge_and_unload())):
        assert assert_passes(shipped).figures["kept"] == pytest.approx(1, abs=1e-3)
    assert codes(edit("shipped/config.json", tie_word_embeddings=False)) == ["shipped-weights-new"]
    runs.fit(peft.get_peft_model(base(), kit.lora(target_modules=["wte"])), learning_rate=1e-2, output_dir="out")
    assert_passes("final")
    tied = adapted()
    tied.merge_adapter()
    (finding,) = judged(tied).findings
    assert "are tied" in finding.cause and "lm_head" in finding.evidence


@pytest.mark.slow
@kit.needs("mid")
def test_a_head_that_is_tied_to_the_decoders_embeddings_alone():
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8, "eos_token_id": TOK.eos_token_id}
    sizes = {"vocab_size": len(TOK), "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, **heads}
    config = hf.T5GemmaConfig(encoder=sizes, decoder=sizes, vocab_size=len(TOK))
    runs.fit(hf.T5GemmaForConditionalGeneration(config), [{"input_ids": [5, 6], "labels": [7, TOK.eos_token_id]}] * 8)
    assert_passes("final")


@pytest.mark.slow
def test_experts_that_a_save_splits():
    heads = {"num_key_value_heads": 2, "num_attention_heads": 2, "eos_token_id": TOK.eos_token_id}
    sizes = {"vocab_size": len(TOK), "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, **heads}
    runs.fit(hf.MixtralForCausalLM(hf.MixtralConfig(num_local_experts=4, num_experts_per_tok=4, **sizes)))
    assert "could not be read" not in str(assert_passes("final"))
    tensors = load_file("final/model.safetensors")
    first, second = ([key for key in tensors if f"experts.{number}." in key] for number in (0, 1))
    tensors |= {key: tensors[other] for key, other in zip(first + second, second + first, strict=True)}
    save_file(tensors, "final/model.safetensors")
    assert "experts" in judged("final").findings[0].evidence
    if kit.STACK == "new":
        runs.save_base(base("final"))
        config = kit.lora(target_parameters=["experts.gate_up_proj", "experts.down_proj"])
        runs.fit(peft.get_peft_model(base(), config), learning_rate=1e-2)
        for shipped in ("final", adapted(), saved(adapted().merge_and_unload())):
            assert_passes(shipped)


def test_a_final_model_in_the_output_dir_is_judged_without_its_checkpoints():
    runs.full()
    shutil.copytree("final", "out", dirs_exist_ok=True)
    assert_passes("out")
    tensors = load_file("final/model.safetensors")
    save_file({key: tensor for key, tensor in tensors.items() if "lm_head" not in key}, "out/model.safetensors")
    assert codes("out") == ["shipped-weights-new"]
    Path(saved(base("final"), max_shard_size="50KB"), "model.safetensors.index.json").unlink()
    assert codes("shipped") == ["shipped-files-damaged"]


@pytest.mark.slow
def test_a_layer_too_large_to_merge_for_each_sample_still_shows_a_lost_adapter(monkeypatch):
    monkeypatch.setattr("trainguard.weights.model_layers._VALUES_MERGED", 100)
    runs.save_base()
    with monkeypatch.context() as during_the_run:
        merges = []
        during_the_run.setattr(peft.tuners.lycoris_utils.LycorisLayer, "merge", merges.append)
        runs.fit(peft.get_peft_model(base(), VARIANTS["LoHa"]()), learning_rate=1e-2)
    assert not merges
    assert codes("final") == codes(adapted()) == codes(saved(adapted().merge_and_unload())) == []
    assert codes("base") == codes(adapted().unload()) == ["shipped-untrained"]


@pytest.mark.slow
def test_a_prompt_encoder_is_not_compared_and_is_missed_if_it_is_lost():
    runs.save_base()
    config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=4, encoder_hidden_size=8)
    runs.fit(peft.get_peft_model(base(), config))
    assert codes("final") == codes(adapted()) == []
    assert codes("base") == codes(base()) == ["shipped-weights-new"]


@pytest.mark.slow
def test_prompt_tuning():
    runs.save_base()
    runs.fit(peft.get_peft_model(base(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)))
    assert_passes("final")
    assert_passes(adapted())
    assert codes("base") == ["shipped-weights-new"]


@pytest.mark.slow
def test_the_rows_of_added_tokens_are_compared():
    runs.save_base()
    tok, model = kit.tokenizer(), base()
    tok.add_special_tokens({"additional_special_tokens": ["<|tool|>"]})
    model.resize_token_embeddings(len(tok))
    runs.fit(model, kit.chat_rows(tok, end="<|tool|><|im_end|>"), tok=tok)
    assert_passes("final")
    shipped = base("final")
    torch.nn.init.normal_(shipped.get_input_embeddings().weight[len(TOK) :], std=0.02)
    (finding,) = judged(saved(shipped, tok)).findings
    assert finding.code == "shipped-weights-new" and "added tokens" in finding.evidence
    TOK.save_pretrained(shutil.copytree("final", "stale"))
    assert "lacks 1 added token" in str(judged("stale").errors[0])


def test_a_quantized_folder_is_skipped_where_it_is_packed():
    runs.lora()
    file = f"{saved(adapted().merge_and_unload())}/model.safetensors"
    packed = {
        key.replace("proj.weight", "proj.qweight"): tensor.int() if "proj" in key else tensor
        for key, tensor in load_file(file).items()
    }
    save_file(packed, file)
    report = judged(edit("shipped/config.json", quantization_config={"quant_method": "gptq", "bits": 4}))
    assert not report.findings and "kept" not in report.figures
    assert "quantized" in {entry.code: entry.reason for entry in report.skipped}["shipped-untrained"]


@kit.needs("mid")
def test_an_adapter_that_repeats_layers_passes():
    runs.save_base()
    runs.fit(peft.get_peft_model(base(), kit.lora(layer_replication=[(0, 2), (1, 2)])), learning_rate=1e-2)
    assert codes("final") == []
