"""The layer in eager PyTorch and BF16: sort, `torch._grouped_mm`, unsort."""

from collections.abc import Callable

import torch
from torch import Tensor


def layer(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Callable[[], Tensor]:
    top_k, experts = ids.shape[1], torch.arange(len(down), device=x.device, dtype=ids.dtype)

    def run() -> Tensor:
        ordered, order = ids.flatten().sort()
        ends = torch.searchsorted(ordered, experts, right=True, out_int32=True)
        gate, up = torch._grouped_mm(x[order // top_k], gate_up.mT, ends).chunk(2, 1)
        hidden = torch.nn.functional.silu(gate) * up * weights.flatten()[order, None].to(x.dtype)
        return torch._grouped_mm(hidden, down.mT, ends)[order.argsort()].view(len(x), top_k, -1).sum(1)

    return run
