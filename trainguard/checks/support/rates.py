"""The learning rate that a fix recommends."""

from __future__ import annotations

from trainguard.edits import Edit

_USUAL_RATE, _USUAL_ADAPTER_RATE = 2e-5, 2e-4


def set_usual_rate(setting: str, *, has_adapter: bool) -> tuple[str, Edit]:
    """The fix and its edit. `setting` is "lr" where the optimizer does not take its rate from the arguments."""
    edit = Edit(setting, _USUAL_ADAPTER_RATE if has_adapter else _USUAL_RATE)
    return f"set {edit}" + (" in your optimizer" if setting == "lr" else ""), edit
