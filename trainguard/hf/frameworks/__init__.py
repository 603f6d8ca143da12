"""What is known of each training framework. A module here that defines `PROFILE` is found by itself."""

import importlib
import pkgutil
import re
from functools import cache
from typing import Any

from trainguard.hf.frameworks.profile import PLAIN, Loss, Profile, TrainerKind

_MODULES = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
PROFILES: list[Profile] = [module.PROFILE for module in _MODULES if hasattr(module, "PROFILE")]


def is_defined_in(code: Any, *packages: str) -> bool:
    """Whether one of these packages defines this class, function or method, or this object's class."""
    return _module_of(code).startswith(tuple(f"{package}." for package in packages))


def framework_of(code: Any) -> Profile | None:
    """The framework that defines it."""
    return _framework_of_module(_module_of(code))


def _module_of(code: Any) -> str:
    return getattr(code, "__module__", None) or ""


@cache
def _framework_of_module(module: str) -> Profile | None:
    return next((profile for profile in PROFILES if re.match(profile.modules, module)), None)


def is_library_code(code: Any) -> bool:
    """Whether what it does is known, because a framework or trainguard itself defines it."""
    return framework_of(code) is not None or is_defined_in(code, "trainguard")


def kind_of(trainer: object) -> TrainerKind:
    """By its attributes, or else by the nearest of its classes that a framework defines."""
    for profile in PROFILES:
        for kind in profile.trainers.values():
            if kind.known_by and all(hasattr(trainer, name) for name in kind.known_by):
                return kind
    for cls in type(trainer).__mro__:
        if framework := framework_of(cls):
            return framework.trainers.get(cls.__name__, framework.fallback)
    return PLAIN


def is_own_loop(trainer: object) -> bool:
    """Whether it only stands in for a loop that the user has written."""
    return kind_of(trainer).loss is Loss.OF_LOOP


def definitions_of(trainer: object, method: str) -> list[Any]:
    """Each definition of the method, on the object and on its classes. The one that is called comes first."""
    namespaces = (vars(trainer), *map(vars, type(trainer).__mro__))
    return [namespace[method] for namespace in namespaces if method in namespace]


def overrides_of(trainer: object, method: str) -> list[Any]:
    """The definitions of the method that are the user's own."""
    return [code for code in definitions_of(trainer, method) if not is_library_code(code)]
