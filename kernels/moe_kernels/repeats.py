"""Makes a repeated call cheap. Checking a GEMM's arguments and packing them takes several times as long as its launch.

A launch depends only on where its tensors lie, so a call whose tensors have the addresses, shapes, strides and types
of an earlier one's reuses it. No tensor is kept alive.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moe_kernels.formats import Launch

_LIMIT = 8192

_allocators: dict[Hashable, Callable[[], Tensor]] = {}
_launches: dict[Hashable, Launch] = {}


def _place(tensor: Tensor) -> tuple[Hashable, ...]:
    """The address also tells the device."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def key_of(options: Hashable, *inputs: Any) -> Hashable:
    """Identifies a call by its inputs, which are tensors or pairs of them. None if they are something else."""
    key = [options]
    try:
        for item in inputs:
            if type(item) is tuple:
                a, b = item  # `_place` twice, without the calls
                key += a.data_ptr(), a.shape, a.stride(), a.dtype, b.data_ptr(), b.shape, b.stride(), b.dtype
            else:
                key += _place(item)
    except (AttributeError, ValueError, RuntimeError):
        return None
    return tuple(key)


def replay(key: Hashable, out: Tensor | None) -> Tensor | None:
    """Repeats a remembered call and returns its output, or returns None."""
    try:
        out = _allocators[key]() if out is None else out
        launch = _launches[key, _place(out)]
    except (KeyError, TypeError, AttributeError, RuntimeError):  # the full call says what is wrong
        return None
    launch()
    return out


def remember(key: Hashable, launch: Launch | None, out: Tensor, allocated: bool) -> None:
    """`launch` has to do all of the call's work, on the caller's own tensors."""
    if key is None or launch is None:
        return
    if len(_launches) >= _LIMIT:
        _allocators.clear()
        _launches.clear()
    _launches[key, _place(out)] = launch
    if allocated:
        _allocators[key] = partial(torch.empty, out.shape, dtype=out.dtype, device=out.device)
