"""What only a loop of the user's own gets wrong."""

import torch
import transformers as hf
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import CosineAnnealingLR, StepLR

from tests import kit
from tests.checks.scenarios import error, healthy, warning
from tests.loop_kit import classifier, classifier_step, language_model, usual_step

CLEARING = ("backward-never-called", "gradients-cleared-early", "gradients-never-cleared")


def calls(*names):
    """A step that makes these calls after its forward pass."""

    def step(parts, batch, number):
        loss = parts.model(**batch).loss
        for name in names:
            getattr(loss if name == "backward" else parts.optimizer, name)()

    return step


def in_order(fix, faulty):
    return usual_step if fix.says("loss.backward(), then optimizer.step(), then optimizer.zero_grad()") else faulty


def scheduled(scheduler, step=usual_step):
    return lambda *given: (step(*given), scheduler.step())


@error("optimizer-never-steps", "12 backward passes")
def step_left_out(guard, fix):
    return language_model().train(in_order(fix, calls("backward", "zero_grad")))


@error("optimizer-never-steps", "25 backward passes")
def accumulation_longer_than_an_epoch(guard):
    def step(parts, batch, number):
        (usual_step if number % 16 == 0 else calls("backward"))(parts, batch, number)

    return language_model().train(step, epochs=100)


@healthy("optimizer-never-steps")
def weights_updated_by_hand(guard):
    def step(parts, batch, number):
        cross_entropy(parts.model(batch[0]), batch[1]).backward()
        for weight in parts.model.parameters():
            weight.data -= 0.1 * weight.grad
        parts.model.zero_grad()

    return classifier().train(step, epochs=3)


@healthy("optimizer-never-steps")
def gradients_measured_before_training(guard):
    parts = language_model()
    with parts.guarded() as guarded:
        for step in (calls("backward", "zero_grad"), usual_step):
            for batch in parts.loader:
                step(parts, batch, 0)
    return guarded.report


@healthy("optimizer-never-steps", *CLEARING)
def one_step_an_epoch(guard):
    parts = language_model()
    return parts.train(
        calls("backward"), epochs=4, after_epoch=lambda: (parts.optimizer.step(), parts.model.zero_grad())
    )


@error("backward-never-called")
def backward_left_out(guard, fix):
    return language_model().train(in_order(fix, calls("step", "zero_grad")))


@healthy(*CLEARING)
def gradients_set_by_hand(guard):
    def step(parts, batch, number):
        weights = list(parts.model.parameters())
        for weight, gradient in zip(weights, torch.autograd.grad(parts.model(**batch).loss, weights), strict=True):
            weight.grad = gradient
        parts.optimizer.step()

    return language_model().train(step)


@error("gradients-cleared-early", "step 3")
def cleared_before_the_step(guard, fix):
    return language_model().train(in_order(fix, calls("backward", "zero_grad", "step")))


@error("gradients-cleared-early")
def zeroed_before_the_step(guard):
    def step(parts, batch, number):
        parts.model(**batch).loss.backward()
        parts.model.zero_grad(set_to_none=False)
        parts.optimizer.step()

    return language_model().train(step)


@warning("gradients-cleared-early", "only 1 of the 3 batches")
def cleared_for_each_accumulated_batch(guard, fix):
    is_fixed = fix.says("zero_grad() only after optimizer.step()")

    def step(parts, batch, number):
        between = calls("backward") if is_fixed else calls("zero_grad", "backward")
        between(parts, batch, number)
        if number % 3 == 0:
            parts.optimizer.step()
            parts.optimizer.zero_grad()

    return language_model().train(step)


@healthy(*CLEARING)
def two_passes_over_each_batch_as_in_sam(guard):
    return language_model().train(lambda *given: (calls("backward", "zero_grad")(*given), usual_step(*given)))


@healthy(*CLEARING)
def adversarial_examples(guard):
    def step(parts, batch, number):
        features = batch[0].clone().requires_grad_()
        cross_entropy(parts.model(features), batch[1]).backward()
        parts.optimizer.zero_grad()
        classifier_step(parts, (batch[0] + 0.01 * features.grad.sign(), batch[1]), number)

    return classifier().train(step)


@error("gradients-never-cleared", "step 4")
def zero_grad_left_out(guard, fix):
    is_fixed = fix.says("optimizer.zero_grad() after each optimizer.step()")
    return language_model().train(usual_step if is_fixed else calls("backward", "step"))


@warning("gradients-never-cleared", "after only some steps")
def steps_each_batch_and_clears_every_second(guard):
    return language_model().train(lambda *given: (calls("backward", "step") if given[2] % 2 else usual_step)(*given))


@healthy(*CLEARING)
def zeroed_between_forward_and_backward(guard):
    def step(parts, batch, number):
        loss = parts.model(**batch).loss
        parts.optimizer.zero_grad(set_to_none=False)
        loss.backward()
        parts.optimizer.step()

    return language_model().train(step)


def with_scaler(end_step):
    scaler = torch.amp.GradScaler("cpu")

    def step(parts, batch, number):
        scaler.scale(parts.model(**batch).loss).backward()
        end_step(scaler, parts.optimizer)
        parts.optimizer.zero_grad()

    return language_model().train(step)


@error("gradients-still-scaled", "65,536 times", "step 1")
def scaled_loss_and_a_plain_step(guard, fix):
    if fix.says("scaler.step(optimizer) and then scaler.update()"):
        return with_scaler(lambda scaler, optimizer: (scaler.step(optimizer), scaler.update()))
    return with_scaler(lambda _, optimizer: optimizer.step())


@healthy("gradients-still-scaled")
def unscaled_before_a_plain_step(guard):
    return with_scaler(lambda scaler, optimizer: (scaler.unscale_(optimizer), optimizer.step(), scaler.update()))


@warning("trains-in-eval-mode", "dropout", "from_pretrained()")
def never_put_in_train_mode(guard, fix):
    parts = language_model()
    parts.model.train(fix.says("model.train() before the loop"))
    return parts.train()


@warning("trains-in-eval-mode", "batch norm", "before step 13")
def left_in_eval_mode_after_an_evaluation(guard, fix):
    parts, is_fixed = classifier(torch.nn.BatchNorm1d(16)), fix.says("model.train() after each evaluation")
    return parts.train(classifier_step, epochs=2, after_epoch=lambda: parts.model.train(is_fixed))


@healthy("trains-in-eval-mode")
def eval_mode_with_no_dropout(guard):
    parts = language_model(make=kit.llama)
    parts.model.eval()
    return parts.train()


@healthy("trains-in-eval-mode")
def only_batch_norm_in_eval_mode(guard):
    parts = classifier(torch.nn.BatchNorm1d(16).eval())
    return parts.train(classifier_step)


@warning("scheduler-out-of-step", "never steps", "0 times in 12 optimizer steps")
def scheduler_never_stepped(guard, fix):
    parts = language_model()
    scheduler = hf.get_linear_schedule_with_warmup(parts.optimizer, 0, 12)
    return parts.train(scheduled(scheduler) if fix.says("scheduler.step() once after each") else usual_step)


@warning("scheduler-out-of-step", "never steps", "StepLR")
def scheduler_of_epochs_never_stepped(guard):
    parts = classifier()
    scheduler = StepLR(parts.optimizer, 1)
    report = parts.train(classifier_step, epochs=2)
    assert not scheduler.last_epoch
    return report


@warning("scheduler-out-of-step", "once an epoch")
def scheduler_of_steps_stepped_each_epoch(guard):
    parts = classifier()
    return parts.train(classifier_step, epochs=3, after_epoch=CosineAnnealingLR(parts.optimizer, 36).step)


@warning("scheduler-out-of-step", "has run out", "made for 3 steps")
def cosine_of_epochs_stepped_each_batch(guard, fix):
    parts = classifier()
    scheduler = CosineAnnealingLR(parts.optimizer, 36 if fix.says("size it for all optimizer steps") else 3)
    return parts.train(scheduled(scheduler, classifier_step), epochs=3)


@warning("learning-rate-stays-zero", "made for 6 steps")
def linear_schedule_runs_out(guard):
    parts = language_model()
    return parts.train(scheduled(hf.get_linear_schedule_with_warmup(parts.optimizer, 0, 6)))


@error("learning-rate-stays-zero", "scheduler.step() after optimizer.step()")
def warm_up_never_stepped(guard):
    parts = language_model()
    scheduler = hf.get_linear_schedule_with_warmup(parts.optimizer, 2, 12)
    report = parts.train()
    assert not scheduler.last_epoch
    return report


@healthy("scheduler-out-of-step", "learning-rate-stays-zero")
def scheduler_of_epochs(guard):
    parts = classifier()
    return parts.train(classifier_step, epochs=3, after_epoch=CosineAnnealingLR(parts.optimizer, 3).step)


@healthy("scheduler-out-of-step")
def first_epoch_left_early(guard):
    parts = classifier()
    scheduler = CosineAnnealingLR(parts.optimizer, 50)
    with parts.guarded() as guarded:
        for number, batch in zip(range(10), parts.loader, strict=False):
            classifier_step(parts, batch, number)
    scheduler.step()
    return guarded.report


@healthy("learning-rate-stays-zero")
def learning_rate_set_by_hand_from_0(guard):
    def step(parts, batch, number):
        usual_step(parts, batch, number)
        parts.optimizer.param_groups[0]["lr"] = 1e-3 * number

    return language_model(lr=0).train(step)


@healthy("optimizer-never-steps", "scheduler-out-of-step")
def data_read_twice_before_one_epoch(guard):
    parts = classifier()
    scheduler = StepLR(parts.optimizer, 1)
    with parts.guarded() as guarded:
        assert len([*parts.loader, *parts.loader]) == 24
        parts.train(classifier_step, is_guarded=False)
    scheduler.step()
    return guarded.report


@healthy("trains-in-eval-mode")
def linear_probe_on_a_frozen_backbone(guard):
    parts = classifier(torch.nn.Sequential(torch.nn.BatchNorm1d(16), torch.nn.Dropout(0.1)))
    parts.model.eval()[:-1].requires_grad_(False)
    return parts.train(classifier_step)
