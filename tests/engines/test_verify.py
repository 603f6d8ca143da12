"""The fingerprint of a run under each engine, against the model that it saves."""

from pathlib import Path

import pytest
import torch
import transformers as hf
from peft import PeftModel, get_peft_model

from tests import kit
from tests.engines.rig import ENGINES, fsdp, in_four_bits, on_ranks, train
from trainguard import verify

TOK = kit.tokenizer()
SETTINGS = {"max_steps": 4, "learning_rate": 1e-2, "save_strategy": "steps", "save_steps": 2}
RUNS = {
    "DDP": (ENGINES["DDP"], None),
    "ZeRO-3": (ENGINES["ZeRO-3"], None),
    "ZeRO-3 with DoRA": (ENGINES["ZeRO-3"], {"use_dora": True}),
    "FSDP1, flat": (fsdp(1, use_orig_params=False), None),
    "FSDP1 with LoRA": (fsdp(1, use_orig_params=True), {}),
    "FSDP2 with LoRA": (ENGINES["FSDP2"], {}),
}


def codes(shipped, tok=None, run="out"):
    return kit.codes(verify(shipped, tok, run=run).findings)


@pytest.mark.parametrize("name", RUNS)
def test_what_an_engine_saves_is_what_it_trained(name):
    engine, adapter = RUNS[name]
    base = Path("base").resolve()
    kit.llama(TOK).to(torch.bfloat16).float().save_pretrained(base)
    TOK.save_pretrained(base)

    def make(guard):
        model = hf.LlamaForCausalLM.from_pretrained(base)
        model = model if adapter is None else get_peft_model(model, kit.lora(**adapter))
        return kit.trainer(guard, model=model, **SETTINGS)

    def save(trainer):
        trainer.save_model("out/final")
        return Path("out").resolve()

    first, _ = on_ranks(lambda: train(make, save), engine)
    assert not first.crash and not first.report.crashed
    report = verify(first.extra / "final", run=first.extra)
    assert not report.findings and not report.skipped, str(report)
    assert report.figures["kept"] == pytest.approx(1, abs=0.01) and report.figures["tensors_compared"] >= 12
    assert codes(base, run=first.extra) == ["shipped-untrained"]
    assert codes(first.extra / "checkpoint-2", run=first.extra) == ["shipped-other-checkpoint"]


def test_an_adapter_that_was_trained_in_four_bits():
    def play():
        trainer = train(lambda guard: kit.trainer(guard, model=in_four_bits(TOK), **SETTINGS), lambda made: made).extra
        trainer.save_model("final")

        def merged(times):
            model = hf.LlamaForCausalLM.from_pretrained("base")
            for _ in range(times):
                model = PeftModel.from_pretrained(model, "final").merge_and_unload()
            return model

        merged(1).save_pretrained("merged")
        bits = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        quantized = hf.LlamaForCausalLM.from_pretrained("merged", quantization_config=bits, device_map={"": "cpu"})
        quantized.save_pretrained("quantized")
        right = ("final", trainer.model.eval(), "merged", quantized, "quantized")
        kept = verify("merged", TOK, run="out").figures["kept"]
        return kept, [codes(one, TOK) for one in right], codes(merged(0), TOK), codes(merged(2), TOK)

    ((kept, right, never, twice),) = on_ranks(play, size=1)
    assert kept == pytest.approx(1, abs=0.01) and not any(right)
    assert (never, twice) == (["shipped-untrained"], ["shipped-update-scaled"])
