import datasets
import torch
import transformers as hf

from tests import kit
from tests.checks.scenarios import error, healthy, warning
from tests.kit import OneShot, chat_rows, loss_changed, masked, nan_at, tokenizer, trainer
from trainguard import GuardedTrainer, masked_mean
from trainguard.core.facts.training import MaskSumFacts
from trainguard.core.ledger import Ledger

TOK = tokenizer()


def scaled(built, scale=65536.0):
    """fp16=True makes no loss scaler on a CPU, so a real one is put in."""
    built.accelerator.scaler, built.accelerator.native_amp = torch.amp.GradScaler("cpu", init_scale=scale), True

    def unscale(optimizer=None):
        built.accelerator.scaler.unscale_(built.optimizer.optimizer)

    built.accelerator.unscale_gradients = unscale
    return built


def gradient_made(value, steps):
    def change(loss, step):
        if step in steps:
            loss.register_hook(lambda gradient: gradient * value)
        return loss

    return loss_changed(change)


def summed_loss(logits, labels):
    return torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="sum")


def count_of(fix, labels, num_items_in_batch):
    is_mended = fix.says("divide the summed loss by num_items_in_batch")
    return num_items_in_batch if is_mended else (labels[:, 1:] >= 0).sum()


class MeanLoss(hf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss


@error("no-steps", "empty")
def empty_train_set(guard, fix):
    is_mended = fix.says("check the filter")
    return trainer(guard, kit.table(chat_rows(TOK)).filter(lambda one: is_mended))


@error("no-steps", "dataloader_drop_last=False", "at most 5")
def drop_last_with_epochs(guard, fix):
    settings = fix.settings(dataloader_drop_last=True)
    return trainer(guard, chat_rows(TOK, 5), per_device_train_batch_size=8, max_steps=-1, **settings)


@error("no-steps", "dataloader_drop_last=False")
def drop_last_with_max_steps(guard, fix):
    size = 5 if fix.says("a batch size of at most 5") else 8
    return trainer(guard, chat_rows(TOK, 5), per_device_train_batch_size=size, dataloader_drop_last=True)


@error("no-steps", "num_train_epochs=1")
def zero_epochs(guard, fix):
    return trainer(guard, max_steps=-1, **fix.settings(num_train_epochs=0))


@healthy("no-steps", "warmup-covers-run")
def one_full_batch_and_uneven_accumulation(guard):
    settings = {"dataloader_drop_last": True, "gradient_accumulation_steps": 3, "max_steps": -1, "num_train_epochs": 2}
    return trainer(guard, chat_rows(TOK, 9), **settings)


@error("learning-rate-zero")
def learning_rate_of_zero(guard, fix):
    return trainer(guard, **fix.settings(learning_rate=0.0))


@warning("warmup-covers-run", "100 steps, and the run 12", "warmup_steps=1")
def warmup_copied_from_a_longer_run(guard, fix):
    return trainer(guard, max_steps=-1, num_train_epochs=1, **fix.settings(warmup_steps=100))


@healthy("warmup-covers-run", "learning-rate-zero")
def warmup_that_starts_from_zero(guard):
    return trainer(guard, max_steps=6, warmup_steps=3)


@healthy("warmup-covers-run")
def warmup_that_a_constant_schedule_ignores(guard):
    return trainer(guard, warmup_steps=100, lr_scheduler_type="constant")


@warning("loss-ignores-accumulation", "3 times too large", stack="mid")
def mean_loss_under_accumulation(guard, fix):
    class OwnMean(hf.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs["labels"]
            return summed_loss(model(**inputs).logits, labels) / count_of(fix, labels, num_items_in_batch)

    return trainer(guard, cls=OwnMean, gradient_accumulation_steps=3)


@warning("loss-ignores-accumulation", "compute_loss_func", stack="mid")
def mean_loss_function_under_accumulation(guard, fix):
    def mean(outputs, labels, num_items_in_batch):
        return summed_loss(outputs.logits, labels) / count_of(fix, labels, num_items_in_batch)

    return trainer(guard, extra={"compute_loss_func": mean}, gradient_accumulation_steps=3)


@healthy("loss-ignores-accumulation")
def override_that_passes_its_arguments_on(guard):
    return trainer(guard, cls=loss_changed(lambda loss, step: loss), gradient_accumulation_steps=3)


@healthy("loss-ignores-accumulation")
def mean_loss_declared_as_such(guard):
    built = trainer(guard, cls=MeanLoss, gradient_accumulation_steps=3)
    built.model_accepts_loss_kwargs = False
    return built


@error("stream-exhausted", "consumed before training")
def generator_already_spent(guard, fix):
    rows = chat_rows(TOK)
    names = {"IterableDataset": datasets.IterableDataset, "function": lambda: iter(rows)}
    return trainer(guard, fix.value("IterableDataset.from_generator(", OneShot([]), **names))


@healthy("stream-exhausted")
def generator_with_just_enough_rows(guard):
    return trainer(guard, OneShot(chat_rows(TOK, 8)), max_steps=4)


@healthy("stream-exhausted")
def stream_that_restarts_each_epoch(guard):
    return trainer(guard, kit.stream(chat_rows(TOK, 4)), max_steps=5)


@error("non-finite-loss", "step 3")
def nan_loss(guard):
    return trainer(guard, cls=nan_at(3), max_steps=4)


@error("non-finite-loss", "lm_head.weight")
def nan_weight_in_the_checkpoint(guard, fix):
    model = kit.llama(TOK)
    if not fix.says("a checkpoint with finite weights"):
        model.lm_head.weight.data[9, 0] = torch.nan
    return trainer(guard, model=model)


@error("non-finite-gradients", "step 2")
def infinite_gradient_under_a_finite_loss(guard):
    return trainer(guard, cls=gradient_made(torch.inf, {2}))


@error("non-finite-gradients")
def nan_gradient_with_clipping_off(guard):
    return trainer(guard, cls=gradient_made(torch.nan, {2}), max_grad_norm=0)


@error("loss-scaler-stuck", "20 steps", "bf16=True")
def scaler_skips_every_step(guard, fix):
    is_bf16 = fix.says("bf16=True")
    dtype = torch.bfloat16 if is_bf16 else torch.float16

    def overflowing(loss, step):
        loss.register_hook(lambda gradient: (gradient * 1e15).to(dtype).float() / 1e15)
        return loss

    built = trainer(guard, cls=loss_changed(overflowing), max_steps=24, bf16=is_bf16)
    return built if is_bf16 else scaled(built)


@healthy("loss-scaler-stuck", "non-finite-gradients")
def scaler_searches_for_its_scale(guard):
    return scaled(trainer(guard, cls=gradient_made(torch.inf, range(6)), max_steps=8))


@error("no-learning-signal", "12 steps")
def loss_multiplied_by_zero(guard):
    return trainer(guard, cls=loss_changed(lambda loss, step: loss * 0), max_steps=12)


@error("no-learning-signal", "64 steps")
def loss_multiplied_by_zero_in_a_long_run(guard):
    return trainer(guard, cls=loss_changed(lambda loss, step: loss * 0), max_steps=900)


@warning("no-learning-signal", "8 steps", stack="mid")
def no_gradient_after_a_resume(guard):
    cls = loss_changed(lambda loss, step: loss * (step < 3))
    trainer(None, cls=cls, save_strategy="steps").train()
    trainer(guard, cls=cls, max_steps=12).train(resume_from_checkpoint=True)


@healthy("no-learning-signal", "loss-not-scalar", "loss-detached")
def a_few_steps_with_no_gradient(guard):
    return trainer(guard, cls=loss_changed(lambda loss, step: loss * (step > 3), GuardedTrainer), max_steps=10)


@error("zero-loss-denominator", "masked_mean")
def custom_mean_over_nothing(guard, fix):
    mask = torch.tensor([fix.says("correct the mask")])
    return trainer(guard, cls=loss_changed(lambda loss, step: masked_mean(loss[None], mask)))


@healthy("non-finite-loss", "non-finite-gradients", noted=["response-marker-not-found"])
def guarded_trainer_meets_an_empty_batch(guard):
    rows = chat_rows(TOK, 12)
    return trainer(
        guard, [*rows[1:], *masked(rows[:1])], cls=GuardedTrainer, per_device_train_batch_size=1, max_steps=12
    )


@healthy("non-finite-loss", stack="mid")
def guarded_trainer_meets_an_empty_micro_batch_among_others(guard):
    rows = chat_rows(TOK, 12)
    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3, "max_steps": 4}
    return trainer(guard, [*rows[1:], *masked(rows[:1])], cls=GuardedTrainer, **settings)


@error("non-finite-gradients", "a batch had no target")
def own_mean_divides_by_the_count_of_an_empty_batch(guard, fix):
    least = 1 if fix.says("count.clamp(min=1)") else 0

    class OwnMean(GuardedTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            is_target = inputs["labels"][:, 1:] >= 0
            total = (model(inputs["input_ids"]).logits[:, :-1].logsumexp(-1) * is_target).sum()
            return total / is_target.sum().clamp(min=least)

    rows = chat_rows(TOK, 12)
    return trainer(guard, [*rows[1:], *masked(rows[:1])], cls=OwnMean, per_device_train_batch_size=1, max_steps=12)


@healthy("zero-loss-denominator")
def custom_mean_over_one_token(guard):
    """masked_mean keeps no report, so the check is run on the facts that it gives."""
    ledger = Ledger()
    ledger.examine([MaskSumFacts(total=1.0)])
    assert masked_mean(torch.tensor([3.0, 5.0]), torch.tensor([True, False])) == 3
    return ledger.report()


@error("loss-not-scalar", "shape [2]")
def loss_not_reduced(guard, fix):
    def per_row(loss, step):
        return fix.value("trainguard.masked_mean(", loss.expand(2), losses=loss.expand(2), mask=torch.ones(2))

    return trainer(guard, cls=loss_changed(per_row))


@error("loss-detached")
def loss_detached(guard, fix):
    is_mended = fix.says("a differentiable function of the outputs")
    return trainer(guard, cls=loss_changed(lambda loss, step: loss if is_mended else loss.detach()))


@healthy(skipped=["learning-rate-zero"])
def cyclic_schedule_that_starts_from_zero(guard):
    model = kit.llama(TOK)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    cyclic = torch.optim.lr_scheduler.CyclicLR(optimizer, base_lr=0.0, max_lr=0.1, step_size_up=2)
    return trainer(guard, model=model, extra={"optimizers": (optimizer, cyclic)})


@healthy(noted=["labels-missing"])
def distillation_with_no_labels(guard):
    class Distiller(hf.Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            loss = model(**inputs).logits.square().mean()
            self.log({"loss": loss.item()})
            return loss

    rows = [{"input_ids": one["input_ids"]} for one in chat_rows(TOK)]
    return trainer(guard, rows, cls=Distiller, collator=hf.DataCollatorWithPadding(TOK))
