"""guard_generation and audit_batch."""

import itertools

import pytest
import torch
import transformers as hf
from peft import PromptTuningConfig, get_peft_model

from tests import kit, media_kit
from trainguard import TrainGuard, TrainGuardError, audit_batch, guard_generation

TOK = kit.tokenizer()
PAD = hf.DataCollatorForSeq2Seq(TOK, pad_to_multiple_of=20)
PROMPT = {
    "input_ids": torch.tensor([[0, 0, 9, 8], [7, 6, 5, 9]]),
    "attention_mask": torch.tensor([[0, 0, 1, 1], [1, 1, 1, 1]]),
}
MODELS = {
    "llama": lambda: kit.llama(TOK),
    "gpt2": lambda: kit.gpt2(TOK),
    "t5": lambda: kit.t5(TOK),
    "lora": lambda: get_peft_model(kit.llama(TOK), kit.lora()),
    "prompt tuning": lambda: get_peft_model(
        kit.llama(TOK), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    ),
}


def leftovers(model):
    return [
        one
        for module in model.modules()
        for one in (*module._forward_hooks, *module._forward_pre_hooks, *{"generate"} & set(vars(module)))
    ]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("options", [{"do_sample": True}, {"num_beams": 2}], ids=str)
def test_generation_is_unchanged_and_no_hook_is_left(name, options):
    model = MODELS[name]().eval()

    def generate():
        torch.manual_seed(0)
        return model.generate(**PROMPT, max_new_tokens=5, **options)

    with guard_generation(model):
        guarded = generate()
    assert torch.equal(guarded, generate()) and not leftovers(model)


@pytest.mark.parametrize(
    "wrap", [lambda model: torch.nn.ModuleDict({"llm": model}), lambda model: get_peft_model(model, kit.lora())]
)
def test_a_model_inside_another_is_guarded_and_cleaned_after_an_error(wrap):
    inner = kit.llama(TOK)
    outer = wrap(inner)
    with pytest.raises(TrainGuardError, match="prompt-id-out-of-range"), guard_generation(outer):
        getattr(outer, "llm", outer).generate(input_ids=torch.tensor([[9999]]))
    assert not leftovers(outer)


def test_a_model_that_cannot_generate_is_refused():
    with pytest.raises(ValueError, match="has no generate"), guard_generation(torch.nn.Linear(1, 1)):
        pass


def test_the_callback_guards_generation_in_evaluation():
    model, rows = (
        kit.t5(TOK),
        [{"input_ids": kit.ids(TOK, q), "labels": kit.ids(TOK, a + "<|im_end|>")} for q, a, _ in kit.facts()],
    )

    class Overflow(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            model.lm_head.register_forward_hook(lambda *given: given[2] * torch.inf)

    settings = {
        "eval_strategy": "steps",
        "eval_steps": 1,
        "predict_with_generate": True,
        "extra": {"compute_metrics": lambda _: {}},
    }
    trainer = kit.trainer(TrainGuard(), rows[4:], model=model, cls=hf.Seq2SeqTrainer, held_out=rows[:4], **settings)
    trainer.add_callback(Overflow())
    with pytest.raises(TrainGuardError, match="non-finite-logits"):
        trainer.train()


def changed(**changes):
    batch = PAD(kit.chat_rows(TOK, 4))
    return {**batch, **{name: change(batch) for name, change in changes.items()}}


@pytest.mark.parametrize(
    ("batch", "codes"),
    [
        (changed(), []),
        ({"input_ids": PROMPT["input_ids"]}, []),
        ({name: values.tolist() for name, values in changed().items()}, []),
        (changed(labels=lambda batch: torch.full_like(batch["labels"], -100)), ["response-marker-not-found"]),
        (
            changed(input_ids=lambda batch: batch["input_ids"].where(batch["input_ids"] != 1, 9999)),
            ["token-id-out-of-range"],
        ),
        (changed(labels=lambda batch: batch["labels"].roll(-1, 1)), ["labels-shifted-twice"]),
        (changed(labels=lambda batch: batch["input_ids"]), ["padding-trained"]),
        ({"input_ids": torch.full((1, 300), 9)}, ["position-overflow"]),
    ],
)
def test_audit_batch(batch, codes):
    report = audit_batch(batch, kit.gpt2(TOK), TOK)
    assert kit.codes(report.findings) == codes and not any(entry.crashed for entry in report.skipped)
    assert "token-id-out-of-range" in (*report.passed, *codes)


def test_audit_batch_needs_no_tokenizer_and_sees_a_resize():
    model, batch = kit.llama(TOK), {"input_ids": torch.tensor([[5, len(TOK)]])}
    assert not audit_batch(batch, model).ok
    model.resize_token_embeddings(len(TOK) + 1)
    assert audit_batch(batch, model).ok


def test_audit_batch_on_a_plain_module_with_one_table():
    model = torch.nn.Sequential(torch.nn.Embedding(10, 4), torch.nn.Linear(4, 10))
    assert kit.codes(audit_batch({"input_ids": torch.tensor([[1, 10]])}, model).findings) == ["token-id-out-of-range"]
    with pytest.raises(TypeError, match="mapping"):
        audit_batch(torch.ones(2), model)


def overflowing_from(token, model):
    """The second row's logits are NaN from this token on, counted from 1."""
    tokens = itertools.count(1)

    def overflow(_, args, output):
        if next(tokens) >= token:
            output.logits[1] = torch.nan

    model.register_forward_hook(overflow)
    return model


@pytest.mark.parametrize("options", [{"do_sample": True}, {"do_sample": False}], ids=str)
def test_logits_that_go_bad_in_mid_call_are_named_and_never_reach_the_sampler(options):
    model = overflowing_from(3, kit.llama(TOK))
    with pytest.raises(TrainGuardError, match="at step 3 of generation") as stop, guard_generation(model):
        model.generate(**PROMPT, min_new_tokens=6, max_new_tokens=6, **options)
    assert stop.value.findings[0].evidence == "sequence 1 of the batch" and stop.value.__context__ is None


def test_bad_logits_that_are_ignored_are_left_as_they_are():
    model = overflowing_from(3, kit.llama(TOK))
    with pytest.raises(RuntimeError, match="probability tensor"), guard_generation(model, ignore=["non-finite-logits"]):
        model.generate(**PROMPT, min_new_tokens=6, max_new_tokens=6, do_sample=True)


def test_a_streamer_gets_no_token_of_bad_logits():
    model, streamed = overflowing_from(3, kit.llama(TOK)), []

    class Streamer:
        def put(self, value):
            streamed.append(value)

    with pytest.raises(TrainGuardError, match="non-finite-logits"), guard_generation(model):
        model.generate(**PROMPT, min_new_tokens=6, max_new_tokens=6, streamer=Streamer())
    assert len(streamed) == 1 + 2  # the prompt, and two tokens


@kit.needs("new")
@pytest.mark.parametrize(("label", "codes"), [(1, []), (7, ["target-out-of-range"])])
def test_audit_batch_reads_the_objects_of_a_detection_batch(label, codes):
    objects = {"class_labels": torch.tensor([label]), "boxes": torch.tensor([[0.5, 0.5, 0.2, 0.2]])}
    report = audit_batch({"pixel_values": torch.randn(2, 3, 16, 16), "labels": [objects] * 2}, media_kit.yolos())
    assert kit.codes(report.findings) == codes and not any(entry.crashed for entry in report.skipped)


def bad_from_the_third_token(model):
    passes = itertools.count(1)
    model.lm_head.register_forward_hook(lambda *given: given[2] * torch.nan if next(passes) >= 3 else None)
    return model


def test_bad_logits_are_named_and_not_the_positions_that_their_made_up_tokens_run_past():
    model = bad_from_the_third_token(kit.gpt2(TOK, n_positions=12))
    with pytest.raises(TrainGuardError) as stop, guard_generation(model):
        model.generate(**PROMPT, max_new_tokens=30)
    assert kit.codes(stop.value.findings) == ["non-finite-logits"]


def test_logits_that_are_made_in_inference_mode_are_judged():
    model = bad_from_the_third_token(kit.llama(TOK))
    model.forward = torch.inference_mode()(model.forward)
    with pytest.raises(TrainGuardError, match="at step 3 of generation"), guard_generation(model):
        model.generate(**PROMPT, min_new_tokens=6, max_new_tokens=6, do_sample=True)


def test_a_warning_of_audit_batch_is_printed_once(capsys):
    model, ids = (
        kit.gpt2(TOK),
        torch.tensor([kit.ids(TOK, "When does ship 5 reach Bari?") + [TOK.pad_token_id] * 24] * 2),
    )
    batch = {"input_ids": ids, "attention_mask": (ids != TOK.pad_token_id).long(), "labels": ids}
    for _ in range(2):
        audit_batch(batch, model, TOK).raise_for_errors()
    assert capsys.readouterr().err.count("warning[padding-trained]") == 1


def test_guard_generation_says_what_it_did_not_look_at():
    model = kit.llama(kit.tokenizer())
    with guard_generation(model) as check:
        model.generate(torch.tensor([[5, 6]]), max_new_tokens=2)
    assert "non-finite-logits" in check.report.passed
    assert "no problem found" not in str(check.report) and "trainguard.verify" in str(check.report)
