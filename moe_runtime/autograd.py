"""Keeps a forward-only result from passing for a differentiable one."""

from typing import Any

import torch
from torch import Tensor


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
