"""A training loop of the user's own, in the shape of the trainer that the watchers read."""

import gc
from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist

from trainguard.hf.compat import uncompiled
from trainguard.hf.trainer.engines import Engine, inner_optimizer
from trainguard.hf.trainer.own_loader import read_loader

_REPLICATING = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)
_SECONDS_FOR_A_VOTE = 1800


class OwnLoop:
    """It trains nothing. The guard calls its methods as the user's loop gets there, so that watchers can wrap them."""

    def __init__(self, model: Any, optimizers: list[Any], loader: Any, tokenizer: Any, output_dir: str | None) -> None:
        self.model_wrapped, self.model = model, _trained_part(model)
        self.loader, self.data = loader, read_loader(loader)
        self.train_dataset, self.data_collator, self.processing_class = self.data.dataset, self.data.collator, tokenizer
        self.engine = _Optimizers(self, [inner_optimizer(optimizer) for optimizer in optimizers])
        self.optimizer = SimpleNamespace(optimizer=next(iter(self.engine.known), None), step_was_skipped=False)
        self.schedulers: list[Any] = []
        self.accelerator = _Backward()
        self.callback_handler, self.control = SimpleNamespace(callbacks=[]), None
        self.state = SimpleNamespace(global_step=0, max_steps=0, epoch=0.0, log_history=[])
        self.args = SimpleNamespace(
            output_dir=output_dir,
            device=next((weight.device for weight in model.parameters()), torch.device("cpu")),
            n_gpu=len(model.device_ids) if isinstance(model, torch.nn.DataParallel) else 1,
            world_size=1,
            process_index=0,
            ddp_timeout=_SECONDS_FOR_A_VOTE,
            train_batch_size=self.data.batch_size or 1,
            # The first step corrects these two.
            gradient_accumulation_steps=1,
            fp16=False,
            # What a loop does in place of these cannot be read.
            learning_rate=None,
            max_grad_norm=None,
            max_steps=-1,
            optim="",
            weight_decay=0.0,
            label_smoothing_factor=0.0,
            load_best_model_at_end=False,
        )

    @property
    def lr_scheduler(self) -> Any:
        return self.schedulers[0] if len(self.schedulers) == 1 else None

    @property
    def scheduled_steps(self) -> int | None:
        """The number of its own steps that the scheduler was made for, if it says."""
        scheduler = self.lr_scheduler
        factor = next(iter(getattr(scheduler, "lr_lambdas", ())), None)
        stock = getattr(factor, "keywords", {}).get("num_training_steps")
        size: int | None = stock or getattr(scheduler, "T_max", None) or getattr(scheduler, "total_steps", None)
        return size

    def count_ranks(self) -> bool:
        """Returns whether their number has changed, as when a framework starts the process group inside the block."""
        before = self.args.world_size
        if dist.is_available() and dist.is_initialized():
            self.args.world_size, self.args.process_index = dist.get_world_size(), dist.get_rank()
        return bool(self.args.world_size != before)

    def find_schedulers(self) -> None:
        """An optimizer has no reference to its scheduler, but gets an `initial_lr` from it."""
        if self.schedulers:
            return
        scheduled = [optimizer for optimizer in self.engine.known if "initial_lr" in optimizer.param_groups[0]]
        kind = torch.optim.lr_scheduler.LRScheduler
        # isinstance would ask each proxy on the heap for its class.
        found = [item for item in gc.get_objects() if issubclass(type(item), kind)] if scheduled else []
        self.schedulers = [item for item in found if inner_optimizer(getattr(item, "optimizer", None)) in scheduled]

    def get_train_dataloader(self) -> Any:
        return self.loader

    def _prepare_inputs(self, inputs: Any) -> Any:
        return inputs

    def compute_loss_context_manager(self) -> Any:
        return nullcontext()

    def note_scaler(self, scaler: Any) -> None:
        """That of the latest backward pass or step, or None."""
        self.engine.has_scaled_loss = scaler is not None
        if scaler is not None:
            self.accelerator.scaler, self.args.fp16 = scaler, True

    def end_step(self) -> None:
        self.state.global_step += 1
        self.engine.has_scaled_loss = False


class _Backward:
    """In the place of the accelerator."""

    scaler = gradient_state = None

    def backward(self, loss: Any, run_backward: Callable[[], None]) -> None:
        run_backward()


class _Optimizers(Engine):
    """Those that the user has named, and any other that steps on the model's weights."""

    def __init__(self, loop: OwnLoop, named: list[Any]) -> None:
        super().__init__(loop)  # type: ignore[arg-type]
        self._loop = loop
        # Each with those that step after it on the same gradients. The others take turns, as in a GAN.
        # It is weak, since a loop may make a new optimizer for each round.
        self.known: WeakKeyDictionary[Any, WeakSet[Any]] = WeakKeyDictionary({item: WeakSet() for item in named})
        self._stepping: WeakSet[Any] | None = None
        self.has_stepped_inside_backward = False
        # Of the step in progress: whether a GradScaler has scaled its loss, and is then left out of the step.
        self.has_scaled_loss, self.bypasses_scaler = False, True

    def adopts(self, optimizer: Any) -> bool:
        if optimizer in self.known:
            return True
        weights = set(map(id, self._loop.model.parameters()))
        if is_ours := any(id(weight) in weights for group in optimizer.param_groups for weight in group["params"]):
            self.known[optimizer] = WeakSet()
        return is_ours

    def note_step(self, optimizer: Any, *, is_first: bool) -> None:
        if is_first:
            self._stepping, self._loop.optimizer.optimizer = self.known[optimizer], optimizer
        if self._stepping is not None:
            self._stepping.add(optimizer)

    @property
    def stepping_weights(self) -> list[Any]:
        stepping = [item for item in self.known if item in (self._stepping or ())]
        return [weight for item in stepping for group in item.param_groups for weight in group["params"]]

    def parameter_groups(self) -> list[dict[str, Any]]:
        """An optimizer that waits for its turn has a learning rate of 0 in this step."""
        return [
            group if self._stepping is None or optimizer in self._stepping else {**group, "lr": 0.0}
            for optimizer in self.known
            for group in optimizer.param_groups
        ]

    @property
    def may_update_unheld_weights(self) -> bool:
        """The loop may have a further optimizer, or step on copies. Only one that steps with no gradient does not."""
        has_gradient = any(weight.grad is not None for weight in self.stepping_weights)
        return self._stepping is None or has_gradient or len(self.known) > 1

    @property
    def scale(self) -> Any:
        return super().loss_scale() if self.has_scaled_loss else None

    def loss_scale(self) -> Any:
        """A scaler that is not asked to step skips no overflow, so the guard must stop it."""
        return None if self.bypasses_scaler else self.scale

    @property
    def steps_inside_backward(self) -> bool:
        return self.has_stepped_inside_backward

    @property
    def _distributed_type(self) -> str:
        return "MULTI_DEVICE" if self._loop.args.world_size > 1 else "NO"


def optimizers_among(given: Any) -> list[Any]:
    """One optimizer, several in a list or a dict, or none. MMEngine's OptimWrapperDict is no Mapping."""
    if hasattr(type(given), "values"):
        given = list(given.values())
    optimizers = list(given) if isinstance(given, list | tuple) else [] if given is None else [given]
    for optimizer in optimizers:
        if not hasattr(inner_optimizer(optimizer), "param_groups"):
            raise TypeError(f"guard_loop needs an optimizer as its second argument, not {type(optimizer).__name__}")
    return optimizers


def _trained_part(model: Any) -> Any:
    """The model inside DDP, and inside a module that adds no weight to it, as those of Lightning and MMEngine do."""
    if isinstance(model, _REPLICATING):
        return _trained_part(model.module)
    if uncompiled(model) is not model or hasattr(model, "get_input_embeddings"):
        return model
    holders = [child for child in model.children() if next(child.parameters(), None) is not None]
    if len(holders) != 1 or next(model.parameters(recurse=False), None) is not None:
        return model
    part = _trained_part(holders[0])
    # A LightningModule is trained through its training_step, which need not call its forward.
    is_called = hasattr(model, "training_step") and type(part).forward is not torch.nn.Module.forward
    return part if is_called or hasattr(part, "get_input_embeddings") else model
