"""A module for each thing that is watched. Every `Watcher` that a module here defines is found by itself."""

from __future__ import annotations

import importlib
import pkgutil

from trainguard.runtime.watchers.base import Watcher

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

# Then by name, so that every rank calls them in the same order.
WATCHERS: list[type[Watcher]] = sorted(Watcher.__subclasses__(), key=lambda cls: (cls.order, cls.__name__))
