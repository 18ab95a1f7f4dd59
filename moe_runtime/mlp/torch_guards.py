"""Keeps autograd and torch.compile from misreading calls whose kernels they cannot see."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import torch
from torch import Tensor

from moe_kernels.checks import is_tracked

P = ParamSpec("P")


def not_compiled(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """As `torch.compiler.disable`, without importing the compiler for those who never use it."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        return (torch.compiler.disable(function) if torch.compiler.is_compiling() else function)(*args, **kwargs)

    return call


class _ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, message: str, *inputs: Tensor) -> Tensor:
        ctx.mark_dirty(out)
        ctx.message = message
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise NotImplementedError(ctx.message)


def forward_only(out: Tensor, function: str, *inputs: Any) -> Tensor:
    """The caller's `out`, such that a backward pass through it raises instead of losing the inputs' gradients."""
    message = f"{function} was given out, so it has no backward pass; call it without"
    return _ForwardOnly.apply(out, message, *filter(is_tracked, inputs))
