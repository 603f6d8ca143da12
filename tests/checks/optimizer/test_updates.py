import torch
import transformers as hf
from peft import get_peft_model

from tests import kit
from tests.checks.optimizer.test_schedule import gradient_made, scaled
from tests.checks.scenarios import error, healthy, warning
from tests.kit import llama, lora, loss_changed, tokenizer, trainer

TOK = tokenizer()
MOVES = ("loss-reaches-no-weight", "weights-not-updated", "updates-vanish")


class AfterSteps(hf.TrainerCallback):
    def __init__(self, steps, action):
        self.steps, self.action = steps, action

    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step in self.steps:
            self.action(model)


def after(steps, action, built):
    built.add_callback(AfterSteps(steps, action))
    return built


def optimized(guard, make_optimizer, make_scheduler=lambda optimizer: None, model=None, **settings):
    model = llama(TOK) if model is None else model
    optimizer = make_optimizer(model)
    extra = {"optimizers": (optimizer, make_scheduler(optimizer))}
    return trainer(guard, model=model, extra=extra, **{"max_steps": 8, **settings})


def adam(model):
    return torch.optim.AdamW(model.parameters(), 1e-3)


def scheduled(guard, factor, **settings):
    return optimized(guard, adam, lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, factor), **settings)


def with_frozen_layers():
    model = llama(TOK)
    model.model.layers.requires_grad_(False)
    return model


class OnCopies(torch.optim.AdamW):
    """Steps on float32 copies of the weights, and writes them back unless told not to."""

    def __init__(self, model, *, writes_back=True):
        self.pairs = [(weight, weight.detach().float().clone().requires_grad_()) for weight in model.parameters()]
        self.writes_back = writes_back
        super().__init__([copy for _, copy in self.pairs], 1e-3)

    def step(self, closure=None):
        for weight, copy in self.pairs:
            copy.grad = weight.grad.float()
        super().step()
        if self.writes_back:
            for weight, copy in self.pairs:
                weight.data.copy_(copy)


def cut_off(fix, after_step=0):
    if fix.says("drop its requires_grad_()"):
        return loss_changed(lambda loss, step: loss)
    return loss_changed(lambda loss, step: loss.detach().requires_grad_() if step > after_step else loss)


@error("loss-reaches-no-weight", "requires_grad_()", "step 3")
def loss_rebuilt_as_a_new_tensor(guard, fix):
    return trainer(guard, cls=cut_off(fix), max_steps=6, weight_decay=0.1)


@warning("loss-reaches-no-weight", "8 steps")
def loss_cut_off_in_mid_run(guard, fix):
    return trainer(guard, cls=cut_off(fix, after_step=2), max_steps=12)


@error("loss-reaches-no-weight", "remove that call of zero_grad()", stack="mid")
def gradients_cleared_before_the_step(guard, fix):
    class Clears(hf.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            if not fix.says("remove that call of zero_grad()"):
                model.zero_grad()

    built = trainer(guard, max_steps=6)
    built.callback_handler.callbacks.insert(0, Clears())
    return built


@healthy("loss-reaches-no-weight")
def constant_stands_in_for_a_few_losses(guard):
    cls = loss_changed(lambda loss, step: torch.tensor(1e-6, requires_grad=True) if 1 < step < 7 else loss)
    return trainer(guard, cls=cls, max_steps=9)


@healthy("updates-vanish", skipped=["loss-reaches-no-weight", "weights-not-updated"])
def optimizer_steps_inside_backward(guard):
    def step(weight):
        weight.data -= 0.1 * weight.grad
        weight.grad = None

    built = trainer(guard, max_steps=6)
    for weight in built.model.parameters():
        weight.register_post_accumulate_grad_hook(step)
    return built


@warning("gradients-always-zero", "lora_A")
def adapter_zeroed_on_both_sides(guard, fix):
    model = get_peft_model(llama(TOK), lora(modules_to_save=["norm"]))
    for name, weight in model.named_parameters():
        if "lora_A" in name and not fix.says("leave lora_A at its random start"):
            torch.nn.init.zeros_(weight)
    return trainer(guard, model=model, max_steps=10, weight_decay=0.1)


@healthy("gradients-always-zero", "learning-rate-stays-zero", *MOVES)
def adapter_under_a_long_warmup(guard):
    return trainer(guard, model=get_peft_model(llama(TOK), lora()), max_steps=14, warmup_steps=9)


@healthy("gradients-always-zero", *MOVES)
def unused_module_and_embedding_rows_under_sgd(guard):
    model = llama(TOK)
    model.spare = torch.nn.Linear(4, 4)
    return optimized(guard, lambda model: torch.optim.SGD(model.parameters(), 1e-3), model=model, max_steps=10)


@warning("weights-not-updated", "unfrozen", "model.layers.0")
def layers_unfrozen_behind_the_optimizer(guard, fix):
    model = with_frozen_layers()
    optimizer = adam(model) if fix.says("build the optimizer over all weights, the frozen ones too") else None
    built = trainer(guard, model=model, extra={"optimizers": (optimizer, None)}, max_steps=8)
    return after({2}, torch.nn.Module.requires_grad_, built)


@warning("weights-not-updated", "replaced", "lm_head")
def head_replaced_late_in_the_run(guard, fix):
    def replace(model):
        halved = model.lm_head.weight.detach() / 2
        if fix.says("weight.data.copy_("):
            model.lm_head.weight.data.copy_(halved)
        else:
            model.lm_head.weight = torch.nn.Parameter(halved)

    return after({20}, replace, trainer(guard, max_steps=28))


@warning("weights-not-updated", "stale copies")
def copies_never_written_back(guard, fix):
    if fix.says("create the optimizer from the parameters of this model"):
        return optimized(guard, adam)
    return optimized(guard, lambda model: OnCopies(model, writes_back=False))


@healthy(*MOVES)
def layers_unfrozen_inside_the_optimizer(guard):
    return after({2}, torch.nn.Module.requires_grad_, optimized(guard, adam, model=with_frozen_layers()))


@healthy(*MOVES)
def layers_frozen_in_mid_run(guard):
    return after({2}, lambda model: model.model.layers.requires_grad_(False), trainer(guard, max_steps=8))


@healthy("weights-not-updated")
def float32_copies_of_bfloat16_weights(guard):
    return optimized(guard, OnCopies, model=llama(TOK).bfloat16(), warmup_steps=4)


@warning("updates-vanish", "max_grad_norm=1.0")
def clipping_leaves_only_weight_decay(guard, fix):
    return trainer(guard, weight_decay=0.1, max_steps=8, **fix.settings(max_grad_norm=1e-14))


@warning("updates-vanish", "learning_rate=2e-05")
def rate_so_low_that_updates_are_rounded_away(guard, fix):
    return trainer(guard, max_steps=8, **fix.settings(learning_rate=2e-15))


@warning("updates-vanish", "returns a factor")
def schedule_returns_the_rate_as_its_factor(guard, fix):
    factor = 1.0 if fix.says("returns a factor, not the learning rate") else 1e-7
    return scheduled(guard, lambda step: factor)


@warning("updates-vanish", "model.layers.0", "parameter group")
def one_group_at_a_mistyped_rate(guard, fix):
    def groups(model):
        body = {"params": model.model.parameters(), "lr": 2e-5 if fix.says("such as 2e-5") else 2e-15}
        return torch.optim.AdamW([body, {"params": model.lm_head.parameters()}], 1e-3)

    return optimized(guard, groups)


@warning("updates-vanish", "undone")
def weights_restored_after_each_step(guard, fix):
    start, built = kit.weights(llama(TOK)), trainer(guard, max_steps=8)
    if fix.says("code that clears the gradients or restores the weights"):
        return built
    return after(range(9), lambda model: model.load_state_dict(start), built)


class GathersMomentsFirst(torch.optim.AdamW):
    """It moves no weight in its first five steps, as the optimizers of the RAdam family may."""

    steps = 0

    def step(self, closure=None):
        self.steps += 1
        (group,) = self.param_groups
        rate, group["lr"] = group["lr"], group["lr"] * (self.steps > 5)
        super().step(closure)
        group["lr"] = rate


@healthy("updates-vanish", "learning-rate-stays-zero")
def optimizer_that_starts_late(guard):
    return optimized(guard, lambda model: GathersMomentsFirst(model.parameters(), 1e-3), max_steps=12)


@healthy("learning-rate-stays-zero")
def schedule_free_optimizer_warms_up_from_zero(guard):
    class ScheduleFree(torch.optim.AdamW):
        def step(self, closure=None):
            (group,) = self.param_groups
            rate, group["taken"] = group["lr"], group.get("taken", 0) + 1
            group["lr"] = group["scheduled_lr"] = rate * (group["taken"] > 12)
            super().step(closure)
            group["lr"] = rate

    return optimized(guard, lambda model: ScheduleFree(model.parameters(), 1e-3), max_steps=18)


@healthy("updates-vanish")
def radam_starts_with_plain_gradient_steps(guard):
    return optimized(guard, lambda model: torch.optim.RAdam(model.parameters(), 2e-7), max_steps=12)


@warning("updates-vanish", "skipped or undone")
def optimizer_that_never_starts(guard):
    class Idle(torch.optim.AdamW):
        def step(self, closure=None):
            pass

    return optimized(guard, lambda model: Idle(model.parameters(), 1e-3), max_steps=12)


@healthy(*MOVES, "learning-rate-stays-zero")
def most_groups_idle_on_purpose(guard):
    def groups(model):
        body = {"params": model.model.parameters(), "lr": 0.0}
        return torch.optim.AdamW([body, {"params": model.lm_head.parameters()}], 1e-3)

    return optimized(guard, groups)


@healthy(*MOVES)
def tight_clipping_and_a_low_rate_under_adam(guard):
    return trainer(guard, max_grad_norm=1e-3, learning_rate=1e-7, max_steps=8)


@healthy(*MOVES, noted=["bf16-updates-lost"])
def bfloat16_norms_that_cannot_move(guard):
    return trainer(guard, model=llama(TOK).bfloat16(), learning_rate=2e-5, max_steps=20)


@healthy(*MOVES, "learning-rate-stays-zero")
def scaler_holds_the_warmup_at_zero(guard):
    cls = gradient_made(torch.inf, range(11))
    return scaled(trainer(guard, cls=cls, max_steps=18, warmup_steps=2, optim="adamw_torch"))


@warning("learning-rate-stays-zero", "will be 0 for 16 of 20 steps", "num_training_steps=20")
def stock_schedule_made_for_a_shorter_run(guard, fix):
    steps = 20 if fix.says("num_training_steps=20") else 4
    return optimized(
        guard, adam, lambda optimizer: hf.get_linear_schedule_with_warmup(optimizer, 1, steps), max_steps=20
    )


@warning("learning-rate-stays-zero", "StepLR", "sized in epochs")
def decay_for_each_epoch_applied_at_each_step(guard, fix):
    steps = 12 if fix.says("size it for 12 steps") else 1
    return optimized(guard, adam, lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, steps), max_steps=12)


@error("learning-rate-stays-zero", "10 of 10 steps")
def schedule_that_never_rises(guard, fix):
    rises = fix.says("let its factor rise above 0")
    return scheduled(guard, lambda step: step / 10 if rises else step // 100, max_steps=10)


@healthy("learning-rate-stays-zero", *MOVES)
def restarts_that_each_reach_zero(guard):
    return scheduled(guard, lambda step: (0, 1, 0.5, 0)[step % 4], max_steps=12)


@warning("no-learning-signal", "lora_alpha is 0")
def adapter_scaled_by_zero_in_mid_run(guard, fix):
    def rescale(model):
        for module in model.modules():
            if hasattr(module, "lora_B"):
                rank = module.r["default"]
                alpha = rank if fix.says("set lora_alpha to r") else 0
                module.scaling["default"] = alpha / rank

    return after({2}, rescale, trainer(guard, model=get_peft_model(llama(TOK), lora()), max_steps=12))


@warning("loss-reaches-no-weight", "unmerge_adapter()")
def adapter_merged_for_an_export_and_left_so(guard, fix):
    def export(model):
        model.merge_adapter()
        if fix:
            fix.run("model.unmerge_adapter()", model=model)

    model = get_peft_model(llama(TOK), lora())
    model.enable_input_require_grads()
    return after({2}, export, trainer(guard, model=model, max_steps=14))


def ruin(model):
    model.lm_head.weight.data.fill_(torch.nan)


@error("update-not-finite", "lm_head.weight")
def last_update_leaves_nan(guard, fix):
    built = trainer(guard)
    return built if fix.says("remove any code that writes NaN to them") else after({2}, ruin, built)


@healthy("update-not-finite")
def unused_weight_that_was_never_initialized(guard):
    model = llama(TOK)
    model.spare = torch.nn.Parameter(torch.full((4, 4), torch.nan))
    return trainer(guard, model=model)


@warning("loss-reaches-no-weight", "frozen in mid-run")
def callback_freezes_the_model_and_leaves_it_so(guard, fix):
    def evaluate(model):
        if not fix.says("evaluate under torch.no_grad() in place of freezing"):
            model.requires_grad_(False)
        with torch.no_grad():
            model(torch.tensor([[7, 8]]))

    model = get_peft_model(llama(TOK), lora())
    model.enable_input_require_grads()
    return after({2}, evaluate, trainer(guard, model=model, max_steps=14))


@healthy("update-not-finite")
def unused_weight_under_an_optimizer_that_keeps_no_state(guard):
    model = llama(TOK)
    model.spare = torch.nn.Parameter(torch.full((4, 4), torch.nan))
    return optimized(guard, lambda model: torch.optim.SGD(model.parameters(), 0.1), model=model, max_steps=2)
