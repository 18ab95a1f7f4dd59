"""Keeps autograd and torch.compile from misreading calls whose kernels they cannot see."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import torch
from torch import Tensor

P = ParamSpec("P")


def not_compiled(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """As `torch.compiler.disable`, without importing the compiler for those who never use it."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        return (torch.compiler.disable(function) if torch.compiler.is_compiling() else function)(*args, **kwargs)

    return call


class _ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, *inputs: Tensor) -> Tensor:
        ctx.mark_dirty(out)
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise NotImplementedError("moe-runtime's experts have no backward pass; detach their output to train around it")


def forward_only(out: Tensor, *inputs: Any) -> Tensor:
    """`out`, such that a backward pass through it raises instead of losing the inputs' gradients."""
    if torch.is_grad_enabled() and (tracked := [t for t in inputs if isinstance(t, Tensor) and t.requires_grad]):
        return _ForwardOnly.apply(out, *tracked)
    return out
