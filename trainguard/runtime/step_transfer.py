"""The one transfer from the device that an optimizer step costs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from trainguard.core.facts.base import Array
from trainguard.hf.transfers import read_numbers

Use = Callable[[Array], None]


class StepTransfer:
    """It is made for the loss and the gradient norm. Values that can wait until then travel with them."""

    def __init__(self) -> None:
        self._waiting: dict[Use, Any] = {}
        self._arrived: list[Callable[[], None]] = []

    @property
    def has_values(self) -> bool:
        return bool(self._waiting or self._arrived)

    def send_along(self, tensor: Any, use: Use) -> None:
        """`use` gets the tensor's values before the optimizer steps."""
        self._waiting[use] = tensor.detach().clone()

    def read(self, numbers: Sequence[Any]) -> list[float | None]:
        waiting, self._waiting = self._waiting, {}
        floats, arrays = read_numbers(numbers, along=list(waiting.values()))
        self._arrived += map(partial, waiting, arrays)
        return floats

    def deliver(self) -> None:
        """Hand over all that was sent along, with a transfer of its own if the step has made none."""
        if self._waiting:
            self.read([])
        while self._arrived:
            self._arrived.pop(0)()
