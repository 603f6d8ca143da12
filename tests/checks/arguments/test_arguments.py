import transformers as hf

from tests import kit
from tests.checks.scenarios import healthy, info
from tests.kit import chat_rows, tokenizer, trainer
from trainguard import audit

CODE = "argument-has-no-effect"
HELD_OUT = chat_rows(tokenizer(), 4, seed=1)


@info(CODE, "eval_steps=1 has no effect under eval_strategy='no'")
def eval_steps_without_a_strategy(guard, fix):
    return trainer(guard, held_out=HELD_OUT, eval_steps=1, **fix.settings(eval_strategy="no"))


@info(CODE, "eval_dataset is not evaluated")
def an_eval_set_without_a_strategy(guard, fix):
    return trainer(guard, held_out=HELD_OUT, **fix.settings())


@info(CODE, "save_steps=1 has no effect", "warmup_steps=1 has no effect under lr_scheduler_type='constant'")
def two_arguments_share_one_line(guard, fix):
    settings = fix.settings(save_strategy="epoch", lr_scheduler_type="constant")
    return trainer(guard, save_steps=1, warmup_steps=1, **settings)


@info(CODE, "eval_steps=50 is never reached", "step 2")
def an_interval_longer_than_the_run(guard, fix):
    return trainer(guard, held_out=HELD_OUT, eval_strategy="steps", **fix.settings(eval_steps=50))


@healthy(CODE)
def every_argument_takes_effect(guard):
    schedule = {"lr_scheduler_type": "constant_with_warmup", "warmup_steps": 1}
    return trainer(guard, held_out=HELD_OUT, eval_strategy="steps", eval_steps=2, **schedule)


@healthy(CODE)
def the_script_is_asked_to_evaluate(guard):
    return trainer(guard, held_out=HELD_OUT, do_eval=True)


@healthy(CODE)
def own_scheduler_reads_the_warm_up(guard):
    model = kit.llama(tokenizer())
    optimizer = kit.torch.optim.AdamW(model.parameters(), 1e-3)
    extra = {"optimizers": (optimizer, hf.get_constant_schedule_with_warmup(optimizer, 1))}
    return trainer(guard, model=model, extra=extra, lr_scheduler_type="constant", warmup_steps=1)


def test_default_intervals_are_not_named_in_a_short_run():
    built = trainer(None, save_strategy="steps", logging_steps=500)
    assert CODE in audit(built).passed
