"""Healthy runs under each engine: they are quiet and unchanged, and what is skipped is what docs/support.md says."""

import re
from pathlib import Path

import pytest
import transformers as hf
from peft import get_peft_model

from tests import kit
from tests.engines.rig import ENGINES, fingerprint, fsdp, in_four_bits, on_ranks, train, zero

TOK = kit.tokenizer()
SKIPPED = Path(__file__).parent / "skipped"
PAGE = Path(__file__).parents[2] / "docs" / "support.md"
SETUPS = {**ENGINES, "FSDP1-flat": fsdp(1, use_orig_params=False), "4-bit": {}}
EVERYTHING = {
    "max_steps": 6,
    "gradient_accumulation_steps": 2,
    "eval_strategy": "steps",
    "eval_steps": 3,
    "save_strategy": "steps",
    "save_steps": 3,
    "load_best_model_at_end": True,
}


def fine_tuning(guard, *, is_quantized=False):
    """As in a script, the arguments come first, so that ZeRO-3 shards the model as it is loaded."""
    if not Path("base").exists():
        kit.llama(TOK).save_pretrained("base")
        TOK.save_pretrained("base")
    args = kit.arguments(**EVERYTHING)
    model = in_four_bits(TOK) if is_quantized else hf.LlamaForCausalLM.from_pretrained("base")
    rows, held_out = kit.table(kit.chat_rows(TOK, 48)), kit.table(kit.chat_rows(TOK, 8, 1))
    return hf.Trainer(model, args, hf.DataCollatorForSeq2Seq(TOK), rows, held_out, TOK, callbacks=[guard])


def passed_and_skipped(name=None):
    """On the first rank, in a run and in its resume."""

    def play():
        return [
            train(lambda guard: fine_tuning(guard, is_quantized=name == "4-bit"), resume=resume)
            for resume in (None, "out/checkpoint-3")
        ]

    ranks = on_ranks(play, SETUPS.get(name), size=1 if name in (None, "4-bit") else 2)
    for outcome in (outcome for rank in ranks for outcome in rank):
        assert (outcome.codes, outcome.crash, outcome.report.crashed, outcome.step) == ([], "", (), 6)
    first, resumed = ranks[0]
    return {*first.report.passed, *resumed.report.passed}, resumed.skipped | first.skipped


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("alone"))
        return passed_and_skipped()


def assert_stored(path, text, request):
    if request.config.getoption("--update-snapshots"):
        path.write_text(text, encoding="utf-8")
    assert text == path.read_text(encoding="utf-8"), "if the change is meant, run it with --update-snapshots"


@pytest.mark.xdist_group("support")
@pytest.mark.parametrize("name", SETUPS)
def test_what_an_engine_skips(name, alone, request):
    passed, skipped = passed_and_skipped(name)
    lost = {code: reason for code, reason in skipped.items() if code not in passed and code not in alone[1]}
    # An adapter's model is not built again from its config.
    assert alone[0] - passed - lost.keys() <= ({"model-differs-from-config"} if name == "4-bit" else set())
    assert_stored(SKIPPED / f"{name}.txt", "".join(f"{code}: {lost[code]}\n" for code in sorted(lost)), request)


@pytest.mark.xdist_group("support")
def test_the_support_page_lists_what_is_skipped(request):
    rows = ["| Engine | Skipped | Why |", "|---|---|---|"]
    for name in SETUPS:
        by_reason = {}
        for line in (SKIPPED / f"{name}.txt").read_text(encoding="utf-8").splitlines():
            code, _, reason = line.partition(": ")
            by_reason.setdefault(reason, []).append(f"`{code}`")
        cells = [f"{', '.join(codes)} | {reason}" for reason, codes in by_reason.items()] or ["None |"]
        rows += [f"| {name if place == 0 else ''} | {cell} |" for place, cell in enumerate(cells)]
    page = PAGE.read_text(encoding="utf-8")
    assert rows[0] in page
    assert_stored(PAGE, re.sub(rf"{re.escape(rows[0])}\n(\|.*\n)*", lambda _: "\n".join(rows) + "\n", page), request)


def with_adapter(guard):
    model = get_peft_model(kit.llama(TOK), kit.lora(lora_dropout=0.1))
    checkpointing = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": False}}
    return kit.sft(guard, model=model, max_steps=4, gradient_accumulation_steps=2, **checkpointing)


def preferences(guard):
    return kit.dpo(guard, kit.pairs(kit.facts(48)), max_steps=5, learning_rate=5e-7)


def unguarded(make):
    trainer = make(None)
    trainer.train()
    return fingerprint(trainer)


@pytest.mark.parametrize(
    ("make", "engine"),
    [
        *(pytest.param(with_adapter, settings, id=f"sft-{name}") for name, settings in ENGINES.items()),
        *(pytest.param(preferences, ENGINES[name], id=f"dpo-{name}") for name in ("ZeRO-2", "ZeRO-3", "FSDP2")),
        pytest.param(with_adapter, zero(0), id="sft-ZeRO-0"),
        pytest.param(with_adapter, zero(1), id="sft-ZeRO-1"),
    ],
)
def test_a_healthy_run_is_quiet_and_ends_with_the_same_weights(make, engine):
    guarded = on_ranks(lambda: train(make, fingerprint), engine)
    assert [(rank.codes, rank.crash, rank.report.crashed) for rank in guarded] == [([], "", ())] * 2
    assert [rank.extra for rank in guarded] == on_ranks(lambda: unguarded(make), engine)


def test_an_added_token_is_not_frozen_under_flat_parameters():
    def make(guard):
        tok = kit.tokenizer()
        tok.add_tokens(["<plan>"], special_tokens=True)
        return kit.trainer(guard, [kit.chat_row(tok, ask, f"<plan>{right}") for ask, right, _ in kit.facts()], tok=tok)

    first, _ = on_ranks(lambda: train(make), SETUPS["FSDP1-flat"])
    assert (first.codes, first.step) == ([], 2) and "untrained-tokens-frozen" in first.report.passed


def test_qlora_at_trls_default_rate_is_quiet():
    def make(guard):
        return kit.dpo(guard, models=lambda tok: (in_four_bits(tok), None), learning_rate=1e-6, bf16=True, max_steps=5)

    (outcome,) = on_ranks(lambda: train(make), size=1)
    assert (outcome.codes, outcome.step) == ([], 5) and "updates-vanish" in outcome.report.passed
