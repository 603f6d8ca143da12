"""See the indices that reach a model's embedding tables, just before each lookup."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from trainguard.core.facts.batches import LookupFacts
from trainguard.hf.compat import is_compiling, uncompiled
from trainguard.hf.model.hooks import hooked
from trainguard.hf.model.parts import base_model
from trainguard.hf.protocols import Model, Trainer


def is_compiled(model: Model) -> bool:
    """A hook inside a compiled model would be traced into its graph."""
    return any(
        uncompiled(module) is not module or getattr(module, "_compiled_call_impl", None) is not None
        for module in model.modules()
    )


def trains_compiled(trainer: Trainer) -> bool:
    """`accelerate launch --dynamo_backend` compiles too, and shows in neither the arguments nor `trainer.model`."""
    if getattr(trainer.args, "torch_compile", False) or is_compiled(trainer.model):
        return True
    # The stand-in for a trainer that was not found has no accelerator, and new TrainingArguments empty its state.
    with suppress(AttributeError):
        return bool(trainer.accelerator.state.dynamo_plugin.backend != "NO")
    return False


@contextmanager
def watching_lookups(model: Model, on_lookup: Callable[[Callable[[], LookupFacts]], None]) -> Iterator[None]:
    """Before each lookup, call `on_lookup` with a function that reads it. Reading waits for the device."""
    base, token_modules = base_model(model), []
    with suppress(AttributeError, NotImplementedError):
        token_modules = list(base.get_input_embeddings().modules())
    with ExitStack() as hooks:
        for name, module in base.named_modules():
            if isinstance(module, torch.nn.Embedding):
                mode = _Lookups(name, on_lookup, is_input_embeddings=module in token_modules)
                hooks.enter_context(hooked(module.register_forward_pre_hook, mode.enter))
                hooks.enter_context(hooked(module.register_forward_hook, mode.leave, always_call=True))
        yield


class _Lookups(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Active inside one table's forward alone. Many subclasses offset or split their input before they look it up."""

    def __init__(
        self, name: str, on_lookup: Callable[[Callable[[], LookupFacts]], None], *, is_input_embeddings: bool
    ) -> None:
        super().__init__()
        self._name, self._on_lookup, self._is_input_embeddings = name, on_lookup, is_input_embeddings

    def enter(self, *_: Any) -> None:
        if not is_compiling():
            self.__enter__()

    def leave(self, *_: Any) -> None:
        if not is_compiling():
            self.__exit__(None, None, None)

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        # A sharded table that has not been gathered has no rows.
        if func is torch.nn.functional.embedding and args[0].numel() and len(args[1]):
            self._on_lookup(lambda: self._read(*args[:2]))
        return func(*args, **(kwargs or {}))

    def _read(self, index: Any, weight: Any) -> LookupFacts:
        index = index.to_local() if hasattr(index, "to_local") else index
        low, high = torch.stack(torch.aminmax(index)).tolist()
        return LookupFacts(
            table=self._name, rows=len(weight), low=low, high=high, is_input_embeddings=self._is_input_embeddings
        )
