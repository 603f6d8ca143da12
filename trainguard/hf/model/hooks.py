"""Hooks that can neither change a pass nor break it, and that a copy of the model does not inherit."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch

from trainguard.core.facts.batches import LookupFacts
from trainguard.hf.compat import is_compiling, uncompiled
from trainguard.hf.model.parts import base_model
from trainguard.hf.protocols import Model, Trainer
from trainguard.hf.shards import local_shard

# What torch.jit.script() calls for a module.
SCRIPTING = torch.jit._recursive, "create_script_module"
OnLookup = Callable[[Callable[[], LookupFacts]], object]


def hooked(register: Callable[..., Any], read: Callable[..., object], **options: bool) -> _Hook:
    """Until the `with` block ends, `read` is a hook of a module. `register` is that module's method for such hooks."""
    hook = _Hook(read)
    hook.handle = register(hook, **options)
    return hook


class _Hook:
    """A teacher or a moving average is often copied from the model in mid-pass. In such a copy it does nothing."""

    def __init__(self, read: Callable[..., object] | None = None) -> None:
        self._read = read
        self.handle: Any = None
        # The dict of hooks of each deep copy of the module.
        self.in_copies: list[dict[int, Any]] = []

    def __call__(self, *arguments: Any) -> None:
        if self._read is not None:
            self._read(*arguments)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.handle.remove()
        for hooks in self.in_copies:
            hooks.pop(self.handle.id, None)

    def __deepcopy__(self, copies: dict[int, Any]) -> _Hook:
        if self.handle is not None:
            self.in_copies.append(copies.get(id(self.handle.hooks_dict_ref()), {}))
        return _Hook()

    def __reduce__(self) -> tuple[Any, ...]:
        """A method that takes any arguments and returns None, so that a saved model loads without trainguard."""
        return getattr, (nullcontext(), "__exit__")


def script_without_hooks(script: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """TorchScript compiles the hooks of a module too, and would fail on the guard's."""
    with ExitStack() as restore:
        for module in model.modules():
            hooks = module._forward_pre_hooks
            restore.callback(setattr, module, "_forward_pre_hooks", hooks)
            module._forward_pre_hooks = type(hooks)(item for item in hooks.items() if not isinstance(item[1], _Hook))
        return script(model, *args, **kwargs)


class Observer:
    """Keeps the first exception of its hooks, to be raised after the pass, where a crash does no harm."""

    def __init__(self) -> None:
        self._failure: Exception | None = None

    def safely(self, read: Callable[..., object], *, in_backward: bool = False) -> Callable[..., None]:
        """A hook that returns nothing. A forward pass under no_grad, such as a teacher's, is not read."""

        def hook(*arguments: Any) -> None:
            if is_compiling() or self._failure is not None or not (in_backward or torch.is_grad_enabled()):
                return
            try:
                read(*arguments)
            except Exception as error:
                # Its traceback would keep the logits alive.
                self._failure = error.with_traceback(None)

        return hook

    def raise_any_failure(self) -> None:
        if self._failure is not None:
            raise self._failure


def output_named(output: Any, name: str) -> Any:
    """A tensor among a model's outputs, or None. A plain module may return its logits alone, or after its loss."""
    if isinstance(output, Mapping):
        value = output.get(name)
    elif name == "logits":
        parts = output if isinstance(output, tuple) else (output,)
        value = next((part for part in parts if isinstance(part, torch.Tensor) and part.ndim), None)
    else:
        value = None
    return value if isinstance(value, torch.Tensor) else None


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
def watching_lookups(model: Model, on_lookup: OnLookup) -> Iterator[None]:
    """Before each embedding lookup, call `on_lookup` with a function that reads it. Reading waits for the device.

    If it returns true, the lookup is made with its indices clamped to the table.
    """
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

    def __init__(self, name: str, on_lookup: OnLookup, *, is_input_embeddings: bool) -> None:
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
        is_lookup = func is torch.nn.functional.embedding and args[0].numel() and len(args[1])
        if is_lookup and self._on_lookup(lambda: self._read(*args[:2])):
            args = (args[0].clamp(0, len(args[1]) - 1), *args[1:])
        return func(*args, **(kwargs or {}))

    def _read(self, index: Any, weight: Any) -> LookupFacts:
        low, high = torch.stack(torch.aminmax(local_shard(index))).tolist()
        return LookupFacts(
            table=self._name, rows=len(weight), low=low, high=high, is_input_embeddings=self._is_input_embeddings
        )
