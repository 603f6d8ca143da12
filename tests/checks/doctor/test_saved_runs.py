"""Runs without a guard, judged afterwards from their folder."""

import os
from contextlib import suppress

import torch
import transformers as hf
from peft import get_peft_model

from tests import kit
from tests.checks.fixes import Fix
from tests.checks.learning.test_curve import audit_the_kept_checkpoint, overfitting
from tests.checks.loss.test_first_predictions import pretrained_language_model
from tests.checks.scenarios import error, healthy, info, warning
from trainguard import TrainGuard, TrainGuardError, audit_run

TOK = kit.tokenizer()
SETTINGS = {"max_steps": 12, "save_strategy": "steps", "save_steps": 4}


def train(rows=None, **settings):
    trainer = kit.trainer(None, rows, **{**SETTINGS, **settings})
    trainer.train()
    return trainer


def judged(rows=None, **settings):
    train(rows, **settings)
    return audit_run("out")


def guard_names(code, **settings):
    """Many fixes send the user to the guard. It must then name this cause, which the second run mends."""
    guard = TrainGuard()
    with suppress(TrainGuardError):
        kit.trainer(guard, output_dir="guarded", **{**SETTINGS, **settings}).train()
    assert kit.codes(guard.report.findings) == [code], str(guard.report)
    return True


def with_adapter():
    return get_peft_model(kit.llama(TOK), kit.lora())


@error("saved-weights-not-finite", "checkpoint-8, checkpoint-12", "keep checkpoint-4", "from step 6")
def nan_behind_the_filter(guard, fix):
    train(cls=kit.nan_at(6))
    return audit_run("out/checkpoint-4" if fix.says("keep checkpoint-4") else "out")


@error("saved-weights-not-finite", "no good checkpoint")
def nan_before_the_first_save(guard, fix):
    if fix.says("TrainGuard() stops such a run") and guard_names("non-finite-loss", cls=kit.nan_at(2)):
        return judged(model=with_adapter())
    return judged(cls=kit.nan_at(2), model=with_adapter())


@error("log-not-finite", "logging_nan_inf_filter", "from step 6")
def only_the_log_of_a_nan_run(guard, fix):
    is_mended = fix.says("add TrainGuard()") and guard_names("non-finite-loss", cls=kit.nan_at(6))
    train(cls=hf.Trainer if is_mended else kit.nan_at(6), save_strategy="no").save_state()
    return audit_run("out")


@warning("log-not-finite", "eval loss")
def eval_set_with_no_target(guard, fix):
    held_out = kit.table(kit.masked(kit.chat_rows(TOK, 2, seed=1)))
    if fix.says("call trainer.evaluate() with TrainGuard(), which names the rows"):
        kit.trainer(guard, held_out=held_out).evaluate()
        (finding,) = (one for one in guard.report.findings if list(one.rows) == [0, 1])
        held_out = Fix(finding).dataset("trainguard.mask_responses(", held_out, changes=["labels"], tokenizer=TOK)
    return judged(held_out=held_out, eval_strategy="steps", eval_steps=4)


@error("log-shows-no-learning", "no row has a token to learn from")
def every_label_masked(guard, fix):
    cls = kit.loss_changed(lambda loss, step: loss * 0)
    return judged(
        cls=hf.Trainer if fix.says("add TrainGuard()") and guard_names("no-learning-signal", cls=cls) else cls
    )


@error("log-shows-no-learning", "the learning rate is 0")
def rate_of_zero(guard, fix):
    return judged(learning_rate=2e-5 if fix.says("set learning_rate above 0") else 0.0)


@warning("log-shows-no-learning", "for 12 steps")
def scheduler_that_ends_early(guard, fix):
    model = kit.llama(TOK)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    scheduler = hf.get_linear_schedule_with_warmup(optimizer, 0, 12 if fix.says("the scheduler for 12 steps") else 3)
    return judged(model=model, extra={"optimizers": (optimizer, scheduler)})


def with_anothers_optimizer(fix, build):
    def parts(model, optimized):
        return {"model": model, "extra": {"optimizers": (torch.optim.AdamW(optimized.parameters(), lr=1e-3), None)}}

    model, faulty = build(), parts(build(), build())
    is_mended = fix.says("run it again with TrainGuard()") and guard_names("optimizer-misses-weights", **faulty)
    return judged(**(parts(model, model) if is_mended else faulty))


@error("saved-weights-never-moved", "every B matrix is still 0")
def optimizer_of_another_adapter(guard, fix):
    return with_anothers_optimizer(fix, with_adapter)


@error("saved-weights-never-moved", "between step 4 and step 12")
def optimizer_of_another_model(guard, fix):
    return with_anothers_optimizer(fix, lambda: kit.llama(TOK))


@error("saved-weights-never-moved", "the final model", "use checkpoint-12")
def a_new_adapter_saved_at_the_end(guard, fix):
    train(model=with_adapter())
    with_adapter().save_pretrained("out")
    return audit_run("out/checkpoint-12" if fix.says("use checkpoint-12") else "out")


@error("checkpoint-damaged", "keep checkpoint-8")
def killed_during_the_last_save(guard, fix):
    train()
    os.truncate("out/checkpoint-12/optimizer.pt", 1000)
    os.remove("out/checkpoint-12/trainer_state.json")
    if fix.says("keep checkpoint-8; give its path to resume_from_checkpoint"):
        if not kit.has_stack("mid"):  # transformers 4.41 cannot resume under this torch
            return audit_run("out/checkpoint-8")
        kit.trainer(guard, **SETTINGS).train(resume_from_checkpoint="out/checkpoint-8")
    return audit_run("out")


@warning("checkpoints-of-several-runs", "checkpoint-4 and checkpoint-12")
def output_dir_used_again(guard, fix):
    train()
    folder = "second" if fix.says("give each run its own output_dir") else "out"
    train(max_steps=4, seed=1, output_dir=folder)
    return audit_run(folder)


@warning("loss-climbs", "learning_rate=0.001")
def rate_far_too_high(guard, fix):
    return judged(model=pretrained_language_model(), max_steps=16, **fix.settings(learning_rate=2.0))


@info("loss-climbs", "has climbed")
def a_climb_that_the_run_recovered_from(guard):
    return judged(cls=kit.loss_changed(lambda loss, step: loss * (9 if 13 < step < 27 else 1)), max_steps=40)


@warning("eval-loss-rises", "keep checkpoint-")
def rows_learned_by_heart(guard, fix):
    if fix:
        return audit_the_kept_checkpoint(fix)
    overfitting(None).train()
    return audit_run("out")


@healthy(
    "log-not-finite",
    "log-shows-no-learning",
    "saved-weights-not-finite",
    "saved-weights-never-moved",
    "checkpoint-damaged",
    "checkpoints-of-several-runs",
    "loss-climbs",
    stack="mid",
)
def resumed_and_finished(guard):
    train()
    kit.trainer(None, max_steps=16, save_strategy="steps", save_steps=4).train(resume_from_checkpoint=True)
    return audit_run("out")


@healthy("saved-weights-never-moved", "log-shows-no-learning")
def adapter_with_a_warm_up(guard):
    train(model=with_adapter(), warmup_steps=6, save_steps=1, max_steps=4).save_model()
    return audit_run("out")


@healthy("log-shows-no-learning")
def first_group_held_at_a_rate_of_zero(guard):
    model = kit.llama(TOK)
    groups = [{"params": model.model.parameters(), "lr": 0.0}, {"params": model.lm_head.parameters(), "lr": 1e-3}]
    return judged(model=model, extra={"optimizers": (torch.optim.AdamW(groups), None)})
