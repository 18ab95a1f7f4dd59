"""Puts our kernels in front of a server's own, which keep the calls that ours refuse.

A server imports DeepGEMM before it loads plugins, and mixes its functions freely. So the module stays, with its
helpers, schedules and layouts, and only the functions that compute are replaced.
"""

import functools
import inspect
import logging
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from moe_kernels import deep_gemm
from moe_kernels.backend import unsupported_reason
from moe_kernels.deep_gemm.logits import in_our_sizes
from moe_kernels.deep_gemm.real import Unsupported, own
from moe_kernels.deep_gemm.settings import current
from moe_runtime.mlp.expert_mlp import expert_mlp

Function = Callable[..., Any]

COMPUTING = [name for name in deep_gemm.__all__ if "_gemm_" in name or name.endswith("mqa_logits")]
_SETTERS = {"set_num_sms": "max_sms", "set_mk_alignment_for_contiguous_layout": "alignment"}

_log = logging.getLogger("moe_runtime")


@functools.cache
def unsupported_device(device: torch.device) -> str | None:
    return None if device.type == "cpu" else unsupported_reason(device)


def in_front(ours: Function, name: str) -> Function:
    """A function of (theirs, arguments). They get a call that `ours` refuses with `Unsupported`, before it has written
    anything, and one that does not fit its signature. Any other exception is a fault, and is raised."""
    reported, signature = False, inspect.signature(ours)

    def call(theirs: Function, /, *args: Any, **options: Any) -> Any:
        nonlocal reported
        try:
            return ours(*args, **options)
        except (Unsupported, TypeError) as refusal:
            if isinstance(refusal, TypeError) and _fits(signature, args, options):
                raise
            if not reported:
                reported = True
                _log.warning("moe-runtime leaves some calls of %s to the server's own kernels: %s", name, refusal)
        return theirs(*args, **options)

    return call


def _fits(signature: inspect.Signature, args: tuple[Any, ...], options: dict[str, Any]) -> bool:
    try:
        signature.bind(*args, **options)
    except TypeError:
        return False
    return True


def _values(operand: Any) -> Any:
    return operand[0] if isinstance(operand, tuple | list) else operand


def on_our_devices(function: Function) -> Function:
    """On another GPU the server's kernels are far quicker than our reference."""

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        values = _values(args[0]) if args else None
        if isinstance(values, Tensor) and (reason := unsupported_device(values.device)):
            raise Unsupported(reason)
        return function(*args, **options)

    return call


served_mlp = on_our_devices(expert_mlp)


def _replacement(name: str, theirs: Function) -> Function:
    ours = own(getattr(deep_gemm, name))
    return functools.partial(in_front(on_our_devices(in_our_sizes(ours) if "logits" in name else ours), name), theirs)


def _setting_both(theirs: Function, field: str) -> Function:
    def set_both(*args: Any, **options: Any) -> None:
        theirs(*args, **options)
        (value,) = *args, *options.values()
        setattr(current, field, value or None)

    return set_both


def reroute(module: ModuleType | None, server: str) -> None:
    """`module` is the server's DeepGEMM. Without one, ours takes its name."""
    if module is None or module is deep_gemm:
        return deep_gemm.install()
    if "_moe_runtime" in vars(module):
        return
    theirs = {name: getattr(module, name) for name in (*COMPUTING, *_SETTERS) if hasattr(module, name)}
    replaced: dict[int, Function] = {}
    for name, function in theirs.items():
        new = _setting_both(function, _SETTERS[name]) if name in _SETTERS else _replacement(name, function)
        setattr(module, name, replaced.setdefault(id(function), new))
    vars(module)["_moe_runtime"] = theirs  # which also keeps the ids above in use
    if hasattr(module, "get_mk_alignment_for_contiguous_layout"):
        current.alignment = module.get_mk_alignment_for_contiguous_layout()
    for name, user in list(sys.modules.items()):
        if name.partition(".")[0] == server and isinstance(user, ModuleType):
            vars(user).update({key: replaced[id(value)] for key, value in vars(user).items() if id(value) in replaced})
