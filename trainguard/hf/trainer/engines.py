"""What differs between DDP, DeepSpeed and FSDP: where weights, gradients, norm and rate are; what a save writes."""

import math
from typing import Any

import torch

from trainguard.core.facts.checkpoints import EmptySave
from trainguard.findings import Edit
from trainguard.hf import compat
from trainguard.hf.protocols import Trainer
from trainguard.hf.shards import is_shard

# The packages whose hooks gather weights and time a pass. They leave the batch as it is.
ENGINE_PACKAGES = ("torch.distributed", "deepspeed")
_STEP_INSIDE_BACKWARD = ("LayerWiseDummyOptimizer", "Lomo", "AdaLomo")
# Where transformers, Accelerate and frameworks on top of them keep the number of ranks that work on one batch.
_SHARED_BATCH_SIZES = (
    "tp_size",
    "_tp_size",
    "pp_size",
    "non_data_parallel_size",
    "tensor_parallel_size",
    "context_parallel_size",
    "sequence_parallel_size",
)


def inner_optimizer(optimizer: Any) -> Any:
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def loss_scaler(trainer: Trainer) -> Any | None:
    """torch's GradScaler. DeepSpeed has one of its own."""
    scaler = getattr(trainer.accelerator, "scaler", None) or getattr(trainer.optimizer, "scaler", None)
    return scaler if scaler is not None and scaler.is_enabled() else None


class Engine:
    """Training with no engine: one process, DDP, or a model that was sharded as it was loaded.

    It reads the trainer at each call, and makes no collective.
    """

    # Only an engine with a name replaces or fills in the weights as train() starts, and saves and loads them itself.
    name = ""
    # Whether a weight's `grad` lasts until the optimizer step, and whether that is None if no gradient reached it.
    keeps_gradients = shows_missing_gradients = True
    # Whether a sharded weight is a flat piece that no longer tells its shape.
    flattens_weights = False

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    # The weights

    @property
    def is_sharded(self) -> bool:
        """Whether a rank holds only a part of the weights."""
        model = self._trainer.model
        return any(map(is_shard, model.parameters())) or getattr(model, "_device_mesh", None) is not None

    @property
    def is_about_to_shard(self) -> bool:
        """Whether the weights are whole now, and train() will shard them. ZeRO-3 may do so as they are loaded."""
        if not (self.name and self.is_sharded):
            return False
        model = self._trainer.model
        is_wrapped = any("_fsdp_wrapped_module" in module._modules for module in model.modules())
        return not is_wrapped and not any(is_shard(weight) or weight.is_meta for weight in model.parameters())

    @property
    def holds_whole_model(self) -> bool:
        """Whether this process can run the model and write its weights without any other."""
        return self._distributed_type == "NO" or self.averages_replicas

    @property
    def averages_replicas(self) -> bool:
        """Whether each rank steps on its own copy. Accelerate names plain data parallelism MULTI_GPU and so on."""
        is_data_parallel = self._distributed_type.startswith("MULTI_") and not ranks_share_batches(self._trainer)
        return is_data_parallel and not self.is_sharded

    @property
    def _distributed_type(self) -> str:
        return str(self._trainer.accelerator.distributed_type.name)

    @property
    def updates_in_float32(self) -> bool:
        """Whether the optimizer steps on float32 values, whatever type the model was loaded in."""
        return False

    # The optimizer step

    def parameter_groups(self) -> list[dict[str, Any]]:
        """The optimizer's groups, with the model's own weights in place of any copies of them."""
        return list(getattr(inner_optimizer(self._trainer.optimizer), "param_groups", None) or ())

    @property
    def may_update_unheld_weights(self) -> bool:
        """Whether a weight may learn though it is in none of those groups."""
        return False

    @property
    def has_own_schedule(self) -> bool:
        """Whether the engine's config sets the learning rate, so that the groups do not show its peak."""
        return False

    @property
    def steps_inside_backward(self) -> bool:
        """LOMO and the layer-wise optimizers have changed the weights by the time that backward() returns."""
        return type(inner_optimizer(self._trainer.optimizer)).__name__ in _STEP_INSIDE_BACKWARD

    @property
    def stepper(self) -> Any | None:
        """The object whose `step` is called inside backward(), once all gradients are there. Most runs have none."""
        return None

    def latest_norm(self) -> float | None:
        """The gradient norm of the stepper's latest step, before clipping. It is the same on all ranks."""
        return None

    def loss_scale(self) -> Any:
        """As a tensor where it is one, since get_scale() would be a transfer of its own. None without a scaler."""
        if (scaler := loss_scaler(self._trainer)) is None:
            return None
        return scaler.get_scale() if scaler._scale is None else scaler._scale

    # Saving

    def empty_save(self, *, is_adapter: bool) -> EmptySave | None:
        return None


class DeepSpeed(Engine):
    """ZeRO-1 and ZeRO-2 shard the optimizer and the gradients, and ZeRO-3 the weights too."""

    name = "DeepSpeed"
    keeps_gradients = shows_missing_gradients = False

    @property
    def _plugin(self) -> Any:
        return self._trainer.accelerator.state.deepspeed_plugin

    @property
    def is_sharded(self) -> bool:
        tensor_parallel = self._plugin.deepspeed_config.get("tensor_parallel", {}).get("autotp_size", 0)
        return bool(self._plugin.zero_stage == 3 or tensor_parallel > 1)

    @property
    def holds_whole_model(self) -> bool:
        has_own_experts = getattr(self.stepper, "has_moe_layers", False)
        return not (self.is_sharded or has_own_experts or ranks_share_batches(self._trainer))

    @property
    def updates_in_float32(self) -> bool:
        return True

    def parameter_groups(self) -> list[dict[str, Any]]:
        groups, optimizer = super().parameter_groups(), getattr(self.stepper, "optimizer", None)
        # Each of its optimizers has another name for the model's weights. ZeRO-3 splits each group further.
        names = ("bit16_groups", "bf16_groups", "fp16_groups")
        if (held := next((getattr(optimizer, name) for name in names if hasattr(optimizer, name)), None)) is None:
            return groups
        of_model: list[dict[str, Any]] = [{**group, "params": []} for group in groups]
        for index, weights in enumerate(held):
            of_model[getattr(optimizer, "sub_group_to_group_id", {}).get(index, index)]["params"] += weights
        return of_model

    @property
    def has_own_schedule(self) -> bool:
        return "scheduler" in self._plugin.deepspeed_config

    @property
    def steps_inside_backward(self) -> bool:
        return True

    @property
    def stepper(self) -> Any | None:
        """None until train() has made it."""
        model = self._trainer.model_wrapped
        return model if hasattr(type(model), "get_global_grad_norm") else None

    def latest_norm(self) -> float | None:
        if (engine := self.stepper) is None:
            return None
        # After a skip, older versions keep the norm of the step before.
        if getattr(engine.optimizer, "overflow", False):
            return math.inf
        if (norm := engine.get_global_grad_norm()) is None:
            return None
        # ZeRO writes -1 for a norm that is not finite.
        return math.nan if (norm := float(norm)) < 0 else norm

    def loss_scale(self) -> Any:
        if (engine := self.stepper) is None or not engine.fp16_enabled():
            return None
        return getattr(engine.optimizer, "cur_scale", None) or getattr(engine.optimizer, "loss_scale", 1.0)

    def empty_save(self, *, is_adapter: bool) -> EmptySave | None:
        zero = self._plugin.deepspeed_config.get("zero_optimization", {})
        # DeepSpeed takes the setting under each of these names.
        gathers = any(value for name, value in zero.items() if name.endswith("_weights_on_model_save"))
        if self._plugin.zero_stage != 3 or gathers or (is_adapter and compat.gathers_adapter_under_zero3()):
            return None
        edit = Edit("stage3_gather_16bit_weights_on_model_save", True)
        left = "an adapter file with no tensor in it" if is_adapter else "no model file"
        cause = f"ZeRO-3 does not gather the weights, so Trainer writes DeepSpeed's shards and {left}"
        return EmptySave(cause, edit, "zero_optimization of the DeepSpeed config", writes_shards=True)


class Fsdp(Engine):
    """Under FSDP2 each weight is a DTensor, and its gradient too."""

    name = "FSDP2"

    @property
    def is_sharded(self) -> bool:
        return True

    @property
    def updates_in_float32(self) -> bool:
        """Accelerate upcasts the trained weights for mixed precision."""
        return bool(self._trainer.accelerator.mixed_precision != "no")

    def empty_save(self, *, is_adapter: bool) -> EmptySave | None:
        plugin = getattr(self._trainer.accelerator.state, "fsdp_plugin", None)
        kind = str(getattr(plugin, "state_dict_type", "FULL_STATE_DICT")).rpartition(".")[2]
        if kind == "FULL_STATE_DICT":
            return None
        edit, cause = Edit("state_dict_type", "FULL_STATE_DICT"), f"under FSDP's {kind}, it returns and writes no file"
        return EmptySave(cause, edit, "fsdp_config", writes_shards=False)


class Fsdp1(Fsdp):
    """The weights of each wrapped module are one flat parameter, of which a rank holds a slice.

    With use_orig_params each weight is a view of its part of that slice, which may be empty.
    """

    name = "FSDP1"
    shows_missing_gradients = False
    flattens_weights = True


def engine_of(trainer: Trainer) -> Engine:
    if isinstance(own := vars(trainer).get("engine"), Engine):
        return own
    if getattr(trainer, "is_deepspeed_enabled", False):
        return DeepSpeed(trainer)
    if getattr(trainer, "is_fsdp_enabled", False):
        is_second = getattr(trainer.accelerator.state.fsdp_plugin, "fsdp_version", 1) == 2
        return Fsdp(trainer) if is_second else Fsdp1(trainer)
    is_wrapped = "_fsdp_wrapped_module" in getattr(trainer.model, "_modules", ())
    return Fsdp1(trainer) if is_wrapped or getattr(trainer, "is_fsdp_xla_enabled", False) else Engine(trainer)


def ranks_share_batches(trainer: Trainer) -> bool:
    """Whether several ranks work on one batch by design, as in tensor, pipeline and context parallelism."""
    model, accelerator = trainer.model, trainer.accelerator
    owners = (
        model,
        trainer.args,
        getattr(accelerator, "parallelism_config", None),
        getattr(getattr(model, "config", None), "distributed_config", None),
    )
    sizes = [getattr(owner, name, None) for owner in owners for name in _SHARED_BATCH_SIZES]
    if hasattr(trainer, "get_tp_size"):  # it knows of DeepSpeed's too
        sizes.append(trainer.get_tp_size())
    return any(isinstance(size, int) and size > 1 for size in sizes)


def ddp_wrapper(trainer: Trainer) -> Any | None:
    modules = trainer.model_wrapped.modules()
    return next((module for module in modules if isinstance(module, torch.nn.parallel.DistributedDataParallel)), None)
