"""PyTorch as a baseline: cuBLAS's block-scaled GEMM, and the layer in BF16."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from moe_kernels.formats import Quantized


def dense(x: Quantized, weights: Quantized) -> Callable[[], Tensor]:
    """cuBLAS takes rows in fours, so they are padded beforehand."""
    rows, padding = len(x[0]), (0, 0, 0, -len(x[0]) % 4)
    values, scales = pad(x[0].view(torch.uint8), padding).view(x[0].dtype), pad(x[1], padding).T.contiguous().T
    return lambda: torch._scaled_mm(values, weights[0].T, scales, weights[1].T, out_dtype=torch.bfloat16)[:rows]


def weight_gradient(a: Quantized, b: Quantized, out: Tensor) -> Callable[[], Tensor]:
    """PyTorch has no call that lets cuBLAS add into its output."""
    return lambda: out.add_(torch._scaled_mm(a[0], b[0].T, a[1], b[1].T, out_dtype=torch.float32))


def forward(
    x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, experts: Tensor | None = None
) -> Tensor:
    """Sort, grouped GEMMs and unsort. Differentiable. `experts` is every id, if the caller has them ready."""
    top_k = ids.shape[1]
    ordered, order = ids.flatten().sort()
    experts = torch.arange(len(down), device=x.device, dtype=ids.dtype) if experts is None else experts
    ends = torch.searchsorted(ordered, experts, right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // top_k], gate_up.mT, ends).chunk(2, 1)
    hidden = torch.nn.functional.silu(gate) * up * weights.flatten()[order, None].to(x.dtype)
    return torch._grouped_mm(hidden, down.mT, ends)[order.argsort()].view(len(x), top_k, -1).sum(1)


def layer(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Callable[[], Tensor]:
    return partial(forward, x, ids, weights, gate_up, down, torch.arange(len(down), device=x.device, dtype=ids.dtype))
