"""Have torch tell a listener of each forward pass, backward pass and optimizer step."""

import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from trainguard.hf.compat import is_compiling
from trainguard.hf.model.hooks import SCRIPTING, hooked, script_without_hooks
from trainguard.hf.trainer.engines import inner_optimizer
from trainguard.hf.trainer.own_loop import OwnLoop
from trainguard.runtime.wraps import Call


class Listener(Protocol):
    def before_forward(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None: ...
    def backward(self, loss: Any, run_backward: Callable[[], Any]) -> None: ...
    def before_step(self, optimizer: Any) -> None: ...
    def after_step(self) -> None: ...


class TorchEvents:
    """torch has no hook for the loss that backward() is given, or for a GradScaler. Those are wraps."""

    def __init__(self, loop: OwnLoop, listener: Listener) -> None:
        self._loop, self._listener = loop, listener
        # Checkpointing repeats passes inside backward(), and LBFGS tries further weights inside its step.
        self._is_in_backward = self._is_searching = False
        self._stepped_inside: Any = None
        # That of the latest step. Another may serve the model meanwhile, or train a second one.
        self._thread: int | None = None
        # The GradScaler that has scaled the loss of the backward pass in progress.
        self._scalers: list[Any] = []

    def attach(self, hooks: ExitStack) -> None:
        # These two are for all optimizers, since the loop may make one, or have more than it has named.
        hooks.callback(register_optimizer_step_pre_hook(self._before_step).remove)
        hooks.callback(register_optimizer_step_post_hook(self._after_step).remove)
        hooks.enter_context(_wrapped(torch.autograd, "backward", self._backward))
        scaler = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
        hooks.enter_context(_wrapped(scaler, "scale", self._scale))
        hooks.enter_context(_wrapped(scaler, "step", self._scaler_step))
        hooks.enter_context(_wrapped(*SCRIPTING, script_without_hooks))
        outer, model = self._loop.model_wrapped, self._loop.model
        # DataParallel calls its module in threads, each with a part of the batch.
        module = outer if isinstance(outer, torch.nn.DataParallel) else model
        if not isinstance(module, torch.jit.ScriptModule):
            hooks.enter_context(hooked(module.register_forward_pre_hook, self._before_forward, with_kwargs=True))

    @property
    def _is_muted(self) -> bool:
        if is_compiling() or torch.jit.is_tracing() or self._is_in_backward or self._is_searching:
            return True
        return self._thread not in (None, threading.get_ident())

    def _before_forward(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._is_muted and torch.is_grad_enabled():
            self._listener.before_forward(module, args, kwargs)

    def _backward(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        call = Call(original, args, kwargs)
        if self._is_muted:
            call.make()
            return
        loss = call.argument(0, "tensors") if call.argument(1, "grad_tensors") is None else None

        def run_backward() -> Any:
            self._scalers.clear()
            call.make()
            return next(iter(self._scalers), None)

        self._is_in_backward = True
        try:
            self._listener.backward(loss, run_backward)
        finally:
            self._is_in_backward = False
        if (optimizer := self._stepped_inside) is not None:
            self._stepped_inside, self._loop.engine.has_stepped_inside_backward = None, True
            self._listener.before_step(optimizer)
            self._listener.after_step()

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        if is_compiling() or self._is_searching or not self._loop.engine.adopts(optimizer):
            return None
        if self._is_in_backward:
            self._stepped_inside = optimizer
            return None
        self._thread = threading.get_ident()
        if callable(closure := kwargs.get("closure")):
            return args, {**kwargs, "closure": self._judging(optimizer, closure)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._judging(optimizer, args[1]), *args[2:]), kwargs
        self._listener.before_step(optimizer)
        return None

    def _judging(self, optimizer: Any, closure: Callable[[], Any]) -> Callable[[], Any]:
        """A step that computes its own gradients, as Lightning's does, is judged once it has them."""
        is_judged = False

        def judged_closure() -> Any:
            nonlocal is_judged
            was_searching, self._is_searching = self._is_searching, self._is_searching or is_judged
            try:
                loss = closure()
            finally:
                self._is_searching = was_searching
            if not is_judged:
                is_judged = True
                self._listener.before_step(optimizer)
            return loss

        return judged_closure

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if not self._is_muted and optimizer in self._loop.engine.known:
            self._listener.after_step()

    def _scale(self, original: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        """The scaler may be another model's. The gradient shows which backward pass its product is a part of."""
        scaled, scalers = original(scaler, outputs), self._scalers
        if scaler.is_enabled() and isinstance(scaled, torch.Tensor) and scaled.requires_grad:
            scaled.register_hook(lambda _: scalers.append(scaler))
        return scaled

    def _scaler_step(self, original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """After an overflow it does not call the optimizer. That is a step too, and many in a row are a fault."""
        inner, engine = inner_optimizer(optimizer), self._loop.engine
        if self._is_muted or not scaler.is_enabled() or not engine.adopts(inner):
            return original(scaler, optimizer, *args, **kwargs)
        self._loop.note_scaler(scaler)  # the loop may have scaled its gradients in any way
        engine.bypasses_scaler = False
        try:
            result = original(scaler, optimizer, *args, **kwargs)
            self._listener.before_step(inner)
            self._listener.after_step()
        finally:
            engine.bypasses_scaler = True
        return result


@contextmanager
def _wrapped(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Inside, a function of a module or of a class calls `around(original, *args, **kwargs)`."""
    original, is_on = getattr(owner, name), True

    @functools.wraps(original)
    def wrap(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs) if is_on else original(*args, **kwargs)

    # A compiled training step must not trace the guard.
    untraced = torch.compiler.disable(wrap)
    setattr(owner, name, untraced)
    try:
        yield
    finally:
        # If something else has wrapped it since, it stays in that chain and passes calls through.
        is_on = False
        if getattr(owner, name) is untraced:
            setattr(owner, name, original)
