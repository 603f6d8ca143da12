"""Save the global random generators, to put them back later."""

from __future__ import annotations

import ctypes
import random
from typing import Any

import numpy as np
import torch

# A Mersenne Twister is 624 words and its position among them.
_TWISTER_BYTES = 625 * 4


class RandomState:
    """The global generators, and this rank's own GPU's."""

    def __init__(self, earlier: RandomState | None = None) -> None:
        """Python and NumPy export their states word by word, so those of `earlier` serve if nothing has changed."""
        self._memory = _memory_of_twisters()
        self._python: Any
        self._numpy: Any
        # Each keeps a spare normal value outside its twister. NumPy's can only be used up without a draw.
        if earlier and self._memory and self._memory == earlier._memory and not earlier._numpy[3]:
            self._python, self._numpy = earlier._python, earlier._numpy
        else:
            self._python, self._numpy = random.getstate(), np.random.get_state()
        self._torch = torch.get_rng_state()
        self._cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch)
        if self._cuda is not None:
            torch.cuda.set_rng_state(self._cuda)


def _memory_of_twisters() -> tuple[object, ...]:
    """Empty if the user has replaced either generator with another kind, and before NumPy 1.24."""
    of_python, of_numpy = getattr(random.getstate, "__self__", None), getattr(np.random, "get_bit_generator", object)()
    if type(of_python) is not random.Random or type(of_numpy) is not np.random.MT19937:
        return ()
    return (
        # In CPython an id is an address, and a generator's twister follows the header of every object.
        ctypes.string_at(id(of_python) + object.__basicsize__, _TWISTER_BYTES),
        vars(of_python).get("gauss_next"),
        ctypes.string_at(of_numpy.ctypes.state_address, _TWISTER_BYTES),
    )
