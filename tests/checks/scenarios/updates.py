import torch
import transformers as hf
from peft import get_peft_model

from tests import kit
from tests.checks.scenarios import error, healthy, warning
from tests.checks.scenarios.schedule import gradient_made, scaled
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


def rewrapped(loss):
    return loss.detach().requires_grad_()


@error("loss-reaches-no-weight", "requires_grad_()", "step 3")
def loss_rebuilt_as_a_new_tensor(guard):
    return trainer(guard, cls=loss_changed(lambda loss, step: rewrapped(loss)), max_steps=6, weight_decay=0.1)


@warning("loss-reaches-no-weight", "8 steps")
def loss_cut_off_in_mid_run(guard):
    return trainer(guard, cls=loss_changed(lambda loss, step: rewrapped(loss) if step > 2 else loss), max_steps=12)


@error("loss-reaches-no-weight", "remove that call of zero_grad()", stack="mid")
def gradients_cleared_before_the_step(guard):
    class Clears(hf.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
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
def adapter_zeroed_on_both_sides(guard):
    model = get_peft_model(llama(TOK), lora(modules_to_save=["norm"]))
    for name, weight in model.named_parameters():
        if "lora_A" in name:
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
def layers_unfrozen_behind_the_optimizer(guard):
    return after({2}, torch.nn.Module.requires_grad_, trainer(guard, model=with_frozen_layers(), max_steps=8))


@warning("weights-not-updated", "replaced", "lm_head")
def head_replaced_late_in_the_run(guard):
    def replace(model):
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach() / 2)

    return after({20}, replace, trainer(guard, max_steps=28))


@warning("weights-not-updated", "stale copies")
def copies_never_written_back(guard):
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
def clipping_leaves_only_weight_decay(guard):
    return trainer(guard, max_grad_norm=1e-14, weight_decay=0.1, max_steps=8)


@warning("updates-vanish", "returns a factor")
def schedule_returns_the_rate_as_its_factor(guard):
    return scheduled(guard, lambda step: 1e-7)


@warning("updates-vanish", "model.layers.0", "parameter group")
def one_group_at_a_mistyped_rate(guard):
    def groups(model):
        body = {"params": model.model.parameters(), "lr": 2e-15}
        return torch.optim.AdamW([body, {"params": model.lm_head.parameters()}], 1e-3)

    return optimized(guard, groups)


@warning("updates-vanish", "undone")
def weights_restored_after_each_step(guard):
    start = kit.weights(llama(TOK))
    return after(range(9), lambda model: model.load_state_dict(start), trainer(guard, max_steps=8))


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
def stock_schedule_made_for_a_shorter_run(guard):
    return optimized(guard, adam, lambda optimizer: hf.get_linear_schedule_with_warmup(optimizer, 1, 4), max_steps=20)


@warning("learning-rate-stays-zero", "StepLR", "sized in epochs")
def decay_for_each_epoch_applied_at_each_step(guard):
    return optimized(guard, adam, lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1), max_steps=12)


@error("learning-rate-stays-zero", "10 of 10 steps")
def schedule_that_never_rises(guard):
    return scheduled(guard, lambda step: step // 100, max_steps=10)


@healthy("learning-rate-stays-zero", *MOVES)
def restarts_that_each_reach_zero(guard):
    return scheduled(guard, lambda step: (0, 1, 0.5, 0)[step % 4], max_steps=12)


@warning("no-learning-signal", "lora_alpha is 0")
def adapter_scaled_by_zero_in_mid_run(guard):
    def silence(model):
        for module in model.modules():
            if hasattr(module, "lora_B"):
                module.scaling["default"] = 0.0

    return after({2}, silence, trainer(guard, model=get_peft_model(llama(TOK), lora()), max_steps=12))


@warning("loss-reaches-no-weight", "unmerge_adapter()")
def adapter_merged_for_an_export_and_left_so(guard):
    model = get_peft_model(llama(TOK), lora())
    model.enable_input_require_grads()
    return after({2}, lambda model: model.merge_adapter(), trainer(guard, model=model, max_steps=14))


def ruin(model):
    model.lm_head.weight.data.fill_(torch.nan)


@error("update-not-finite", "lm_head.weight")
def last_update_leaves_nan(guard):
    return after({2}, ruin, trainer(guard))


@healthy("update-not-finite")
def unused_weight_that_was_never_initialised(guard):
    model = llama(TOK)
    model.spare = torch.nn.Parameter(torch.full((4, 4), torch.nan))
    return trainer(guard, model=model)


@warning("loss-reaches-no-weight", "frozen in mid-run")
def callback_freezes_the_model_and_leaves_it_so(guard):
    model = get_peft_model(llama(TOK), lora())
    model.enable_input_require_grads()
    return after({2}, lambda model: model.requires_grad_(False), trainer(guard, model=model, max_steps=14))


@healthy("update-not-finite")
def unused_weight_under_an_optimizer_that_keeps_no_state(guard):
    model = llama(TOK)
    model.spare = torch.nn.Parameter(torch.full((4, 4), torch.nan))
    return optimized(guard, lambda model: torch.optim.SGD(model.parameters(), 0.1), model=model, max_steps=2)
