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


def is_tracked(*inputs: Any) -> bool:
    """Whether autograd follows any of these. They may be of any type."""
    if torch.is_grad_enabled():
        for item in inputs:
            if isinstance(item, Tensor) and item.requires_grad:
                return True
    return False


class _ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, *inputs: Tensor) -> Tensor:
        ctx.mark_dirty(out)
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise NotImplementedError("expert_mlp was given out, so it has no backward pass; call it without")


def forward_only(out: Tensor, *inputs: Any) -> Tensor:
    """`out`, such that a backward pass through it raises instead of losing the inputs' gradients."""
    return _ForwardOnly.apply(out, *filter(is_tracked, inputs)) if is_tracked(*inputs) else out
