"""A fix works only if the model comes out right: each is applied as printed, trained, saved and loaded again."""

import ast
import re

import pytest
import torch
import transformers as hf
from peft import AutoPeftModelForCausalLM, AutoPeftModelForSequenceClassification, PeftModel, get_peft_model

from tests import kit
from tests.checks.fixes import Fix
from tests.checks.pretrained.test_checkpoints import saved
from tests.checks.resume import test_resuming as resuming
from tests.checks.saving import test_saving as saving
from tests.checks.saving.test_saving import llama
from tests.checks.scenarios import all_scenarios
from trainguard import TrainGuard, audit

pytestmark = pytest.mark.slow

IDS = torch.tensor([[7, 30, 200, 41]])
BASE = "base"
load = hf.LlamaForCausalLM.from_pretrained


def logits(model):
    return model.eval()(IDS).logits.detach()


def fix_of(report, code):
    (finding,) = (one for one in report.findings if one.code == code)
    return Fix(finding)


def exported(trainer):
    trainer.save_model("export")
    auto = AutoPeftModelForCausalLM if isinstance(trainer.model, PeftModel) else hf.AutoModelForCausalLM
    return auto.from_pretrained("export")


# Stop tokens


def answer_of(model, tok, **options):
    prompt = kit.ids(tok, kit.render(tok, [kit.user(kit.facts()[0][0])], add_generation_prompt=True))
    return tok.decode(model.generate(torch.tensor([prompt]), max_new_tokens=12, **options)[0, len(prompt) :])


def chat_on_a_base_model(has_adapter, end="<|im_end|>", eos="<|bos|>"):
    tok = kit.tokenizer(eos_token=eos)
    llama(eos_token_id=3).save_pretrained("base")
    model = get_peft_model(load("base"), kit.lora(modules_to_save=["lm_head"])) if has_adapter else load("base")
    rows = [kit.chat_row(tok, question, "Oslo", end) for question, _, _ in kit.facts()]
    return kit.trainer(TrainGuard(), rows, tok=tok, model=model, max_steps=40, learning_rate=0.03), tok


def test_a_whole_model_stops_at_the_end_of_its_turn():
    trainer, tok = chat_on_a_base_model(has_adapter=False)
    trainer.model.generation_config.update(**fix_of(audit(trainer), "end-of-turn-not-a-stop").settings())
    trainer.train()
    assert answer_of(exported(trainer), tok) == "Oslo<|im_end|>"


def test_an_adapter_stops_at_its_bases_stop_token():
    fix = fix_of(audit(chat_on_a_base_model(has_adapter=True)[0]), "end-of-turn-not-a-stop")
    assert fix.says("end each answer with <|bos|>") and not fix.finding.edits
    trainer, tok = chat_on_a_base_model(has_adapter=True, end="<|im_end|><|bos|>")
    trainer.train()
    assert answer_of(exported(trainer), tok) == "Oslo<|im_end|><|bos|>"


def stop_ids_in(fix):
    return ast.literal_eval(re.search(r"pass eos_token_id=(\[.*?\]) to generate", fix.finding.fix)[1])


@pytest.mark.parametrize(("code", "end"), [("end-of-turn-not-a-stop", "<|im_end|>"), ("no-stop-token", "")])
def test_an_adapter_with_a_new_eos_stops_only_with_the_ids_of_the_fix(code, end):
    fix = fix_of(audit(chat_on_a_base_model(True, end, eos="<|im_end|>")[0]), code)
    trainer, tok = chat_on_a_base_model(has_adapter=True, eos="<|im_end|>")
    trainer.train()
    model = exported(trainer)
    assert answer_of(model, tok, eos_token_id=stop_ids_in(fix)) == "Oslo<|im_end|>" != answer_of(model, tok)


# Saving


RELOADED = {
    "temperature_without_sampling": load,
    "array_in_the_models_config": load,
    "generation_setting_in_the_models_config": load,
    "adapter_added_twice": AutoPeftModelForCausalLM.from_pretrained,
    "norms_unfrozen_by_hand": lambda path: PeftModel.from_pretrained(llama(), path),
    "adapted_layer_unfrozen_by_hand": lambda path: PeftModel.from_pretrained(llama(), path),
    "head_replaced_by_a_deeper_one": saving.DeeperBert.from_pretrained,
    "layer_removed_by_hand": hf.AutoModelForSequenceClassification.from_pretrained,
    "embeddings_replaced_by_larger_ones": hf.AutoModelForSequenceClassification.from_pretrained,
    **dict.fromkeys(
        ["new_pooler_under_an_adapter", "pooler_that_a_masked_checkpoint_lacks"],
        AutoPeftModelForSequenceClassification.from_pretrained,
    ),
}


@pytest.mark.parametrize(
    "scenario",
    [pytest.param(one, id=one.name, marks=kit.needs(one.stack)) for one in all_scenarios() if one.name in RELOADED],
)
def test_the_checkpoint_of_a_fixed_run_is_the_trained_model(scenario):
    trainer = scenario.run(TrainGuard(), fix_of(scenario.play()[0], scenario.codes[0]))
    trainer.args.learning_rate = 0.05
    trainer.train()
    torch.manual_seed(1)
    assert torch.equal(logits(RELOADED[scenario.name]("out/checkpoint-2")), logits(trainer.model))


def test_tied_embeddings_unfrozen_by_hand_come_back():
    tied = saved(llama(tie_word_embeddings=True))
    fix = fix_of(audit(saving.saving(None, saving.with_unfrozen("embed", load(tied)))), "trained-weights-not-saved")
    trainer = saving.saving(None, get_peft_model(load(tied), kit.lora(**fix.settings())), learning_rate=0.05)
    trainer.train()
    assert torch.equal(logits(exported(trainer)), logits(trainer.model))


def test_a_tied_head_survives_the_merge():
    def build(**lora):
        model = get_peft_model(llama(tie_word_embeddings=True), kit.lora(**lora))
        return saving.saving(None, model, learning_rate=0.05)

    fix = fix_of(audit(build(target_modules=["q_proj", "lm_head"])), "merge-changes-tied-weights")
    assert fix.says("move lm_head from target_modules to modules_to_save")
    trainer = build(target_modules=["q_proj"], modules_to_save=["lm_head"])
    trainer.train()
    trained, merged = logits(trainer.model), trainer.model.merge_and_unload()
    if "merged.config.tie_word_embeddings = False" in fix.finding.fix:
        merged.config.tie_word_embeddings = False
    merged.save_pretrained("merged")
    assert torch.allclose(logits(load("merged")), trained, atol=1e-4)


# Resuming


def preference_trainer(build, guard, has_adapter, model=None, **settings):
    extra = {"peft_config": kit.lora()} if has_adapter and model is None else {}
    settings = {**resuming.SETTINGS, "learning_rate": 0.01, **settings}
    return build(guard, models=lambda _: [model or load(BASE)], extra=extra, **settings)


def reference_logits(trainer):
    if trainer.ref_model is not None:
        return logits(trainer.ref_model)
    assert list(trainer.model.peft_config) == ["default"]
    with trainer.model.disable_adapter():
        return logits(trainer.model)


@kit.needs("mid")
@pytest.mark.parametrize("has_adapter", [False, True], ids=["whole", "adapter"])
@pytest.mark.parametrize("build", [kit.kto, kit.dpo])
def test_a_new_run_from_a_checkpoint_keeps_the_reference(build, has_adapter):
    llama().save_pretrained(BASE)
    first, guard = preference_trainer(build, None, has_adapter, max_steps=4), TrainGuard()
    first.train()
    preference_trainer(build, guard, has_adapter, learning_rate=0.001).train(resume_from_checkpoint=True)
    assert kit.codes(guard.report.findings) == ["resume-overrides-setting"]
    second = preference_trainer(build, None, has_adapter, output_dir="second")
    fix_of(guard.report, "resume-overrides-setting").run("trainer.model.load_", trainer=second)
    assert torch.equal(logits(second.model), logits(first.model))
    second.train()
    assert torch.allclose(reference_logits(second), logits(load(BASE)), atol=1e-6)
    assert not torch.equal(logits(second.model), logits(first.model))
    assert torch.allclose(logits(exported(second)), logits(second.model), atol=1e-6)


@kit.needs("new")
def test_converted_experts_resume_as_if_never_interrupted():
    resuming.mixtral().save_pretrained(BASE)

    def build(guard):
        return preference_trainer(kit.kto, guard, False, hf.MixtralForCausalLM.from_pretrained(BASE))

    whole, guard = build(None), TrainGuard()
    whole.train()
    build(guard).train(resume_from_checkpoint="out/checkpoint-2")
    fix, resumed = fix_of(guard.report, "resume-weights-differ"), build(guard)
    fix.run("trainer.model.load_", trainer=resumed)
    resumed.train(resume_from_checkpoint="out/checkpoint-2")
    assert kit.same_weights(kit.weights(resumed.model), kit.weights(whole.model))
    assert not kit.codes(guard.report.findings)


@kit.needs("mid")
def test_an_adapter_loaded_by_hand_is_named_exactly_where_it_becomes_the_reference():
    llama().save_pretrained(BASE)
    preference_trainer(kit.dpo, None, True).train()
    model, guard = PeftModel.from_pretrained(load(BASE), resuming.CHECKPOINT, is_trainable=True), TrainGuard()
    preference_trainer(kit.dpo, guard, True, model).train(resume_from_checkpoint=resuming.CHECKPOINT)
    assert kit.codes(guard.report.findings) == ["resume-changes-reference"] * ("ref" in model.peft_config)


@kit.needs("mid")
def test_a_new_run_starts_from_the_trained_adapter():
    llama().save_pretrained(BASE)
    first, guard = get_peft_model(load(BASE), kit.lora()), TrainGuard()
    resuming.first_run(model=first, max_steps=4, learning_rate=0.05, save_only_model=True)
    model = get_peft_model(load(BASE), kit.lora())
    resuming.resume(guard, model=model)
    fix = fix_of(guard.report, "resume-without-optimizer")
    model = fix.run("PeftModel.from_pretrained(", PeftModel=PeftModel, base=load(BASE))
    assert torch.equal(logits(model), logits(first))
    second = kit.trainer(guard, model=model, output_dir="second")
    second.train()
    assert not kit.codes(guard.report.findings) and torch.equal(logits(exported(second)), logits(model))
