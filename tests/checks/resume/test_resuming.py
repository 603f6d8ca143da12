"""transformers 4.41 cannot load a random state under this torch, so these runs need the mid stack."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers as hf
from accelerate.data_loader import DataLoaderShard, SkipBatchSampler
from peft import get_peft_model
from safetensors.torch import load_file, save_file

from tests import kit
from tests.checks import scenarios
from tests.checks.gradient.library import train_with_bug
from tests.checks.saving.test_saving import llama, with_unfrozen
from trainguard import TrainGuard

error, warning, healthy = (partial(one, stack="mid") for one in (scenarios.error, scenarios.warning, scenarios.healthy))

SETTINGS = {"save_strategy": "steps", "save_steps": 2, "max_steps": 6}
CHECKPOINT = "out/checkpoint-4"
ALL = (
    "resume-checkpoint-damaged",
    "resume-has-no-steps",
    "resume-not-finite",
    "resume-weights-differ",
    "resume-overrides-setting",
    "resume-changes-data",
    "resume-loses-its-place",
    "resume-without-optimizer",
    "resume-rescales-adapter",
)


def first_run(guard=None, **settings):
    kit.trainer(guard, **{**SETTINGS, **settings}).train()


def resume(guard, checkpoint=CHECKPOINT, *, callback=None, **settings):
    trainer = kit.trainer(guard, **{**SETTINGS, **settings})
    if callback:
        trainer.add_callback(callback)
    trainer.train(resume_from_checkpoint=checkpoint)


def new_run(guard, fix, adapt=lambda model: model, **settings):
    assert fix.says("call train() without resume_from_checkpoint, in a new output_dir")
    model = adapt(fix.run("from_pretrained(", from_pretrained=hf.LlamaForCausalLM.from_pretrained))
    return kit.trainer(guard, model=model, output_dir="second", **{**SETTINGS, **settings})


def as_printed(guard, fix, **settings):
    fix.run("trainer.train(", trainer=kit.trainer(guard, **{**SETTINGS, **settings}))


def rewrite(checkpoint, change):
    path = f"{checkpoint}/model.safetensors"
    tensors = change({key: tensor.clone() for key, tensor in load_file(path).items()})
    save_file(tensors, path, metadata={"format": "pt"})


def ruin(checkpoint):
    rewrite(checkpoint, lambda tensors: {key: tensor * torch.nan for key, tensor in tensors.items()})


def rows(count):
    return kit.chat_rows(kit.tokenizer(), count)


def own_optimizer(make):
    model = llama()
    return {"model": model, "extra": {"optimizers": (make(list(model.parameters())), None)}}


@healthy(*ALL)
def plain_resume(guard):
    first_run()
    resume(guard)


@healthy(*ALL)
def adapter_resumed_in_its_third_epoch_with_uneven_accumulation(guard):
    settings = {"rows": rows(13), "gradient_accumulation_steps": 3, "max_steps": 10}
    first_run(model=get_peft_model(llama(), kit.lora(modules_to_save=["norm"])), **settings)
    resume(guard, "out/checkpoint-8", model=get_peft_model(llama(), kit.lora(modules_to_save=["norm"])), **settings)


@healthy(*(code for code in ALL if code != "resume-loses-its-place"), skipped=["resume-loses-its-place"])
def stream_resumed_in_bfloat16(guard):
    first_run(rows=kit.stream(rows(24)), learning_rate=0.01)
    resume(guard, rows=kit.stream(rows(24)), learning_rate=0.01, model=llama().bfloat16())


# The files


@error("resume-checkpoint-damaged", "trainer_state.json", 'resume_from_checkpoint="out/checkpoint-4"')
def killed_before_the_state_was_written(guard, fix):
    first_run()
    Path("out/checkpoint-6/trainer_state.json").unlink()
    return as_printed(guard, fix) if fix else resume(guard, True)


# Steps remain


@warning("resume-has-no-steps", "max_steps=12")
def all_steps_are_done(guard, fix):
    first_run()
    resume(guard, True, **fix.settings())


@warning("resume-has-no-steps", "num_train_epochs=3")
def one_more_epoch_asked_as_one_epoch(guard, fix):
    first_run(rows=rows(4), max_steps=-1, num_train_epochs=2)
    resume(guard, rows=rows(4), max_steps=-1, **fix.settings(num_train_epochs=1))


@healthy(*ALL)
def finished_run_extended(guard):
    first_run(rows=rows(4), max_steps=-1, num_train_epochs=2)
    resume(guard, rows=rows(4), max_steps=-1, num_train_epochs=3)


# The weights


@error("resume-not-finite", 'resume_from_checkpoint="out/checkpoint-2"')
def two_latest_checkpoints_are_nan(guard, fix):
    first_run()
    ruin("out/checkpoint-4")
    ruin("out/checkpoint-6")
    return as_printed(guard, fix, max_steps=8) if fix else resume(guard, True, max_steps=8)


@error("resume-not-finite", 'the last finite one: trainer.train(resume_from_checkpoint="out/checkpoint-2")')
def nan_after_a_good_bin_checkpoint(guard, fix):
    first_run()
    ruin(CHECKPOINT)
    torch.save(load_file(path := Path("out/checkpoint-2/model.safetensors")), path.with_name("pytorch_model.bin"))
    path.unlink()
    return as_printed(guard, fix) if fix else resume(guard)


@error("resume-not-finite", "optimizer state")
def moments_are_nan(guard, fix):
    first_run()
    state = torch.load(f"{CHECKPOINT}/optimizer.pt")
    state["state"][0]["exp_avg"].fill_(torch.nan)
    torch.save(state, f"{CHECKPOINT}/optimizer.pt")
    return as_printed(guard, fix) if fix else resume(guard)


@error("resume-weights-differ", "_orig_mod.")
def checkpoint_of_a_compiled_model(guard, fix):
    first_run()
    rewrite(CHECKPOINT, lambda tensors: {f"_orig_mod.{key}": tensor for key, tensor in tensors.items()})
    if fix.says("rename the checkpoint's keys"):
        rewrite(CHECKPOINT, lambda tensors: {key.removeprefix("_orig_mod."): one for key, one in tensors.items()})
    resume(guard)


@warning("resume-weights-differ", "lm_head.weight")
def checkpoint_without_the_head(guard, fix):
    first_run()
    rewrite(CHECKPOINT, lambda tensors: {key: tensor for key, tensor in tensors.items() if "lm_head" not in key})
    resume(guard, "out/checkpoint-2" if fix.says("resume from a checkpoint that holds them") else CHECKPOINT)


def mixtral():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    return hf.MixtralForCausalLM(hf.MixtralConfig(vocab_size=480, num_hidden_layers=1, num_local_experts=2, **sizes))


def load_mixtral(fix):
    return fix.run("from_pretrained(", from_pretrained=hf.MixtralForCausalLM.from_pretrained)


@warning("resume-weights-differ", 'from_pretrained("out/checkpoint-4")', stack="new")
def experts_saved_in_their_original_layout(guard, fix):
    first_run(model=mixtral())
    resume(guard, model=load_mixtral(fix) if fix else mixtral())


@healthy("resume-weights-differ")
def experts_converted_by_from_pretrained_first(guard):
    first_run(model=mixtral())
    resume(guard, model=hf.MixtralForCausalLM.from_pretrained(CHECKPOINT))


@healthy("resume-weights-differ")
def experts_converted_from_a_copy_of_the_checkpoint(guard):
    first_run(model=mixtral())
    resume(guard, model=hf.MixtralForCausalLM.from_pretrained(shutil.copytree(CHECKPOINT, "copy")))


@error("resume-weights-differ", "is of a whole model")
def adapter_resumed_from_a_whole_model(guard, fix):
    first_run(save_only_model=True)
    if fix:
        return new_run(guard, fix, lambda model: get_peft_model(model, kit.lora()))
    return resume(guard, model=get_peft_model(llama(), kit.lora()))


@error("resume-weights-differ", "target_modules")
def adapter_moved_to_other_layers(guard, fix):
    first_run(model=get_peft_model(llama(), kit.lora()))
    layers = {"target_modules": ["k_proj", "o_proj"]}
    if fix.says("use the target_modules and modules_to_save of the checkpoint's adapter_config.json"):
        config = json.loads(Path(CHECKPOINT, "adapter_config.json").read_text())
        layers = {name: config[name] for name in ("target_modules", "modules_to_save")}
    resume(guard, model=get_peft_model(llama(), kit.lora(**layers)))


@warning("trained-weights-not-saved", "modules_to_save")
def unfrozen_norms_are_one_finding_on_a_resume(guard, fix):
    first_run(model=with_unfrozen("norm"))
    if fix.says("start the run again, in a new output_dir"):
        model = get_peft_model(llama(), kit.lora(**fix.settings()))
        return kit.trainer(guard, model=model, output_dir="second", **SETTINGS)
    return resume(guard, model=with_unfrozen("norm"))


@warning("resume-weights-differ", "global_step is 0")
def callback_draws_the_head_again(guard, fix):
    class NewHead(hf.TrainerCallback):
        def on_train_begin(self, args, state, control, model, **kwargs):
            if not fix.says("only when state.global_step is 0") or state.global_step == 0:
                torch.nn.init.normal_(model.lm_head.weight, std=0.02)

    first_run()
    trainer = kit.trainer(NewHead(), **SETTINGS)
    trainer.add_callback(guard)
    trainer.train(resume_from_checkpoint=CHECKPOINT)


# Settings


@warning("resume-overrides-setting", "ignores learning_rate=0.0001, weight_decay=0.1", "learning_rate=0.001")
def lower_rate_and_more_decay(guard, fix):
    first_run()
    resume(guard, **fix.settings(learning_rate=1e-4, weight_decay=0.1))


@warning("resume-overrides-setting", "ignores lr=0.0002")
def lower_rate_in_the_users_own_optimizer(guard, fix):
    first_run(**own_optimizer(partial(torch.optim.AdamW, lr=5e-4)))
    resume(guard, **own_optimizer(partial(torch.optim.AdamW, **fix.settings(lr=2e-4))))


@warning("resume-overrides-setting", '"save_steps": 1', "trainer_state.json")
def more_frequent_saves(guard, fix):
    first_run()
    resume(guard, **fix.settings(save_steps=1))


@healthy("resume-overrides-setting")
def groups_with_rates_of_their_own(guard):
    def make(weights):
        return torch.optim.AdamW([{"params": weights[:4], "lr": 2e-4}, {"params": weights[4:], "lr": 2e-4}])

    first_run(**own_optimizer(make))
    resume(guard, **own_optimizer(make))


@healthy("resume-overrides-setting")
def new_rate_put_in_force_by_a_later_callback(guard):
    class SetRate(hf.TrainerCallback):
        def on_train_begin(self, args, state, control, optimizer, lr_scheduler, **kwargs):
            lr_scheduler.base_lrs = [args.learning_rate] * len(optimizer.param_groups)

    first_run()
    resume(guard, learning_rate=1e-4, callback=SetRate())


@healthy("resume-overrides-setting")
def new_kind_of_schedule_which_does_apply(guard):
    first_run(save_steps=0.3)
    resume(guard, lr_scheduler_type="cosine", save_steps=0.3, max_steps=12)


# Data


@warning("resume-changes-data", "another size", "was epoch 0.333, and is now epoch 0.167")
def twice_as_many_rows(guard, fix):
    first_run()
    return new_run(guard, fix, rows=rows(48)) if fix else resume(guard, rows=rows(48))


@warning("resume-changes-data", "has other rows", "about 100%")
def other_rows_of_the_same_number(guard, fix):
    first_run(TrainGuard(quiet=True))
    resume(guard, rows=kit.chat_rows(kit.tokenizer(), seed=0 if fix.says("the data of the first run") else 1))


@warning("resume-changes-data", "set gradient_accumulation_steps=1")
def more_accumulation(guard, fix):
    first_run()
    resume(guard, **fix.settings(gradient_accumulation_steps=2))


@warning("resume-changes-data", "gradient_accumulation_steps was 1 and is 2")
def more_accumulation_on_a_stream(guard, fix):
    first_run(rows=kit.stream(rows(48)))
    resume(guard, rows=kit.stream(rows(48)), **fix.settings(gradient_accumulation_steps=2))


@healthy(noted=["resume-changes-data"], stack="new")
def half_the_batch_and_twice_the_accumulation(guard):
    first_run()
    resume(guard, per_device_train_batch_size=1, gradient_accumulation_steps=2)


@healthy(noted=["resume-changes-data"])
def new_rows_from_their_start(guard):
    first_run()
    resume(guard, rows=rows(48), ignore_data_skip=True)


# The optimizer


@warning("resume-without-optimizer", "save_only_model=True")
def checkpoint_of_the_model_alone(guard, fix):
    first_run(save_only_model=not fix.says("which takes save_only_model=False"))
    resume(guard)


@warning("resume-without-optimizer", "lacks optimizer.pt")
def optimizer_deleted_to_save_space(guard, fix):
    first_run()
    Path(CHECKPOINT, "optimizer.pt").unlink()
    return as_printed(guard, fix) if fix else resume(guard, learning_rate=1e-4)


@healthy("resume-without-optimizer")
def optimizer_that_keeps_no_state(guard):
    first_run(optim="sgd")
    resume(guard, optim="sgd")


@warning("resume-rescales-adapter", "lora_alpha=8")
def adapter_resumed_with_another_alpha(guard, fix):
    first_run(model=get_peft_model(llama(), kit.lora(lora_alpha=8)))
    resume(guard, model=get_peft_model(llama(), kit.lora(**fix.settings(lora_alpha=64))))


@warning("resume-not-passed-to-train", "trainer.args.resume_from_checkpoint")
def checkpoint_named_only_in_the_arguments(guard, fix):
    first_run()
    settings = {**SETTINGS, "resume_from_checkpoint": CHECKPOINT}
    return as_printed(guard, fix, **settings) if fix else kit.trainer(guard, **settings)


@healthy("resume-not-passed-to-train")
def first_start_of_a_script_that_resumes_if_it_can(guard):
    return kit.trainer(guard, resume_from_checkpoint=True)


# The reference


def kto(guard, start="base", **settings):
    """With no reference of its own, so that the trainer makes one."""
    if not Path("base").exists():
        llama().save_pretrained("base")
    return kit.kto(guard, models=lambda _: [hf.LlamaForCausalLM.from_pretrained(start)], **{**SETTINGS, **settings})


@warning("resume-changes-reference", "loaded before the trainer was built")
def checkpoint_loaded_by_hand_before_a_kto_resume(guard, fix):
    kto(None).train()
    kto(guard, "base" if fix.says("as the first run did") else CHECKPOINT).train(resume_from_checkpoint=CHECKPOINT)


@healthy(*ALL, "resume-changes-reference")
def kto_resumed_from_its_base(guard):
    kto(None).train()
    kto(guard).train(resume_from_checkpoint=CHECKPOINT)


# The best model


def keeping_the_first(guard, model):
    picks = {
        "load_best_model_at_end": True,
        "metric_for_best_model": "score",
        "eval_strategy": "steps",
        "eval_steps": 2,
    }
    extra = {"compute_metrics": lambda given: {"score": 1.0}}
    return kit.trainer(
        guard, model=model, held_out=kit.chat_rows(kit.tokenizer(), 2, 1), extra=extra, **picks, **SETTINGS
    )


@warning("best-model-not-loaded", "from_pretrained", stack="new")
def best_experts_saved_in_their_original_layout(guard, fix):
    if not fix:
        return keeping_the_first(guard, mixtral())
    trainer = keeping_the_first(None, mixtral())
    trainer.train()
    best_loss = next(entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry)
    assert keeping_the_first(guard, load_mixtral(fix)).evaluate()["eval_loss"] == pytest.approx(best_loss, abs=1e-6)
    return None


@healthy("best-model-not-loaded")
def best_adapter_loaded(guard):
    return keeping_the_first(guard, get_peft_model(llama(), kit.lora()))


@scenarios.info("resume-loses-its-place", "were not due", stack="mid")
def resumed_loader_shuffles_as_in_the_first_epoch(guard, fix):
    def forgetting_the_epoch(set_epoch, loader, epoch):
        set_epoch(loader, 0 if isinstance(loader.batch_sampler, SkipBatchSampler) else epoch)

    settings = {"per_device_train_batch_size": 6, "max_steps": 10}
    first_run(**settings)
    checkpoint = "out/checkpoint-8" if fix.says("a checkpoint at the end of an epoch") else "out/checkpoint-6"
    trainer = kit.trainer(guard, **{**SETTINGS, **settings})
    train_with_bug(trainer, DataLoaderShard, "set_epoch", forgetting_the_epoch, resume_from_checkpoint=checkpoint)
