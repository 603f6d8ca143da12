"""Make a micro-batch of the arguments of a forward pass, and of the loader's batch that they came from."""

import inspect
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from trainguard.core.facts.base import IGNORE_INDEX, Task
from trainguard.hf.model.hooks import output_named
from trainguard.hf.model.parts import base_model
from trainguard.runtime.own_loop.loader_tap import Delivered, LoaderTap, main_input, sample_of, tensors_in
from trainguard.runtime.run import MicroBatch, Run

_SCANNED = ("input_ids", "labels", "attention_mask")
_PASSES_TO_PROVE_TARGETS = 4
_NEARLY_ALL = 0.9


class PassReader:
    def __init__(self, run: Run, tap: LoaderTap) -> None:
        self._run, self._tap, self._hooks = run, tap, ExitStack()
        parameters = inspect.signature(base_model(run.trainer.model).forward).parameters.values()
        self._names = [
            item.name for item in parameters if item.kind in (item.POSITIONAL_ONLY, item.POSITIONAL_OR_KEYWORD)
        ]
        self._samples_of_step: set[tuple[int, bytes]] = set()
        # Whether the first pass was given the tokens and labels that the loader gave.
        self.is_as_loaded: bool | None = None
        # The most that a pass has had.
        self.rows = 1
        # An autoencoder's batches come with classes too. For a model of no known kind, the gradient must show that
        # the loss teaches them.
        self._takes_targets = run.task is not Task.OTHER
        self._tries_left, self._on_trial = _PASSES_TO_PROVE_TARGETS, None

    def read(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> MicroBatch:
        run, given = self._run, self._by_name(args, kwargs)
        tensors = tensors_in(given)
        # A cache or a hidden state would keep its graph alive.
        inputs: dict[str, Any] = {name: value for name, value in given.items() if isinstance(value, int | float | str)}
        inputs |= {name: tensor.detach() for name, tensor in tensors.items()}
        batch = MicroBatch(inputs, inputs, run.step, run.batches_seen + 1)
        delivered = self._on_trial = None
        if (main := main_input(tensors)) is not None:
            sample, self.rows = sample_of(main), max(self.rows, len(main) if main.ndim else 0)
            delivered = self._tap.take(sample)
            is_repeat = delivered is None and sample in self._samples_of_step
            batch.is_new = not is_repeat and not any(tensor.requires_grad for tensor in tensors.values())
            self._samples_of_step.add(sample)
            is_ids = run.setup.model.input_size and main.ndim == 2 and main.dtype in (torch.int64, torch.int32)
            if is_ids and run.task is Task.OTHER and main is next(iter(tensors.values())):
                inputs.setdefault("input_ids", main)
        if delivered is not None and main is not None:
            batch.numbers = delivered.numbers
            if "labels" not in inputs and (targets := _targets_among(delivered, tensors, main)) is not None:
                if self._takes_targets:
                    inputs["labels"] = targets.to(main.device)
                elif self._tries_left:
                    self._on_trial, self._tries_left = targets, self._tries_left - 1
        if self.is_as_loaded is None:
            loaded = self._tap.waiting if delivered is None else [delivered]
            self.is_as_loaded = main is not None and any(_begins_with(whole.tensors, inputs) for whole in loaded)
        return batch

    def read_output(self, output: Any) -> None:
        targets, logits = self._on_trial, output_named(output, "logits")
        if targets is not None and logits is not None and logits.grad_fn and logits.shape[:-1] == targets.shape:
            self._hooks.callback(logits.register_hook(partial(self._try_targets, targets)).remove)

    def end_step(self) -> None:
        self._samples_of_step.clear()
        self._hooks.close()

    def _by_name(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        names = [*self._names, *(f"argument {number}" for number in range(len(self._names), len(args)))]
        given: dict[str, Any] = {}
        for name, value in (*zip(names, args, strict=False), *kwargs.items()):
            # Many modules take the whole batch as one argument.
            given.update(tensors_in(value) if isinstance(value, Mapping) else {name: value})
        return given

    def _try_targets(self, targets: Any, gradient: Any) -> None:
        with self._run.judge.safely("reading-the-loader"):
            if gradient is not None and not targets.is_floating_point() and gradient.shape[-1] > 1:
                is_raised = (gradient.argmin(-1).cpu() == targets.cpu())[targets.cpu() != IGNORE_INDEX]
                self._takes_targets |= len(is_raised) > 1 and bool(is_raised.float().mean() >= _NEARLY_ALL)


def _begins_with(loaded: Mapping[str, Any], passed: Mapping[str, Any]) -> bool:
    """Whether these are its tokens and labels, or their first rows, as where a loop makes micro-batches."""
    names = [name for name in _SCANNED if name in loaded]
    if not names or names != [name for name in _SCANNED if name in passed]:
        return False
    return all(torch.equal(loaded[name][: len(passed[name])].cpu(), passed[name].cpu()) for name in names)


def _targets_among(delivered: Delivered, passed: Mapping[str, Any], main: Any) -> Any | None:
    """Those that the loop keeps for its own loss: the labels, or the one tensor of a tuple that it does not pass on."""
    tensors = delivered.tensors
    if not all(map(str.isdigit, tensors)):
        return tensors.get("labels", tensors.get("label"))
    samples = {delivered.sample, *(sample_of(tensor) for tensor in passed.values() if tensor is not main)}
    others = [tensor for tensor in tensors.values() if sample_of(tensor) not in samples]
    return others[0] if len(others) == 1 and others[0].shape[:1] == main.shape[:1] else None
