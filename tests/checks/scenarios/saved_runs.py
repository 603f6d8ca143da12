"""Runs without a guard, judged afterwards from their folder."""

import os

import torch
import transformers as hf
from peft import get_peft_model

from tests import kit
from tests.checks.scenarios import error, healthy, info, warning
from tests.checks.scenarios.curve import coin_flips, evaluated
from tests.checks.scenarios.first_predictions import pretrained_language_model
from trainguard import audit_run

TOK = kit.tokenizer()


def train(rows=None, **settings):
    trainer = kit.trainer(None, rows, **{"max_steps": 12, "save_strategy": "steps", "save_steps": 4, **settings})
    trainer.train()
    return trainer


def judged(rows=None, **settings):
    train(rows, **settings)
    return audit_run("out")


def with_adapter():
    return get_peft_model(kit.llama(TOK), kit.lora())


@error("saved-weights-not-finite", "checkpoint-8, checkpoint-12", "keep checkpoint-4", "from step 6")
def nan_behind_the_filter(guard):
    return judged(cls=kit.nan_at(6))


@error("saved-weights-not-finite", "no good checkpoint")
def nan_before_the_first_save(guard):
    return judged(cls=kit.nan_at(2), model=with_adapter())


@error("log-not-finite", "logging_nan_inf_filter", "from step 6")
def only_the_log_of_a_nan_run(guard):
    train(cls=kit.nan_at(6), save_strategy="no").save_state()
    return audit_run("out")


@warning("log-not-finite", "eval loss")
def eval_set_with_no_target(guard):
    return judged(held_out=kit.masked(kit.chat_rows(TOK, 2)), eval_strategy="steps", eval_steps=4)


@error("log-shows-no-learning", "no row has a token to learn from")
def every_label_masked(guard):
    return judged(cls=kit.loss_changed(lambda loss, step: loss * 0))


@error("log-shows-no-learning", "the learning rate is 0")
def rate_of_zero(guard):
    return judged(learning_rate=0.0)


@warning("log-shows-no-learning", "for 12 steps")
def scheduler_that_ends_early(guard):
    model = kit.llama(TOK)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    return judged(model=model, extra={"optimizers": (optimizer, hf.get_linear_schedule_with_warmup(optimizer, 0, 3))})


@error("saved-weights-never-moved", "every B matrix is still 0")
def optimizer_of_another_adapter(guard):
    other = torch.optim.AdamW(with_adapter().parameters(), lr=1e-3)
    return judged(model=with_adapter(), extra={"optimizers": (other, None)})


@error("saved-weights-never-moved", "between step 4 and step 12")
def optimizer_of_another_model(guard):
    return judged(extra={"optimizers": (torch.optim.AdamW(kit.llama(TOK).parameters(), lr=1e-3), None)})


@error("saved-weights-never-moved", "the final model", "use checkpoint-12")
def a_new_adapter_saved_at_the_end(guard):
    train(model=with_adapter())
    with_adapter().save_pretrained("out")
    return audit_run("out")


@error("checkpoint-damaged", "keep checkpoint-8")
def killed_during_the_last_save(guard):
    train()
    os.truncate("out/checkpoint-12/optimizer.pt", 1000)
    os.remove("out/checkpoint-12/trainer_state.json")
    return audit_run("out")


@warning("checkpoints-of-several-runs", "checkpoint-4 and checkpoint-12")
def output_dir_used_again(guard):
    train()
    return judged(max_steps=4, seed=1)


@warning("loss-climbs", "learning_rate=2e-05")
def rate_far_too_high(guard):
    return judged(model=pretrained_language_model(), learning_rate=2.0, max_steps=16)


@info("loss-climbs", "has climbed")
def a_climb_that_the_run_recovered_from(guard):
    return judged(cls=kit.loss_changed(lambda loss, step: loss * (9 if 13 < step < 27 else 1)), max_steps=40)


@warning("eval-loss-rises", "keep checkpoint-")
def rows_learnt_by_heart(guard):
    evaluated(None, coin_flips(16), coin_flips(32, seed=1), save_strategy="steps", save_steps=5).train()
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
