"""Replaces methods of one object, and leaves its class alone."""

from collections.abc import Callable
from functools import partial
from typing import Any


def wrap_methods(target: Any, **wrappers: Callable[..., Any]) -> None:
    """Each wrapper gets the object, the method that it replaces and the arguments. Only once."""
    if vars(target).setdefault("_moe_runtime_wrappers", wrappers) is not wrappers:
        return
    for name, wrapper in wrappers.items():
        setattr(target, name, partial(wrapper, target, getattr(target, name)))
