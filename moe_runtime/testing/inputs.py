"""Random weights and tokens, from torch's global generator."""

import torch
from torch import Tensor

Pair = tuple[Tensor, Tensor]
Device = torch.device | str


def random_fp8(*shape: int, block_rows: int = 1, device: Device = "cpu") -> Pair:
    """(values, scales) with scales that differ widely and are no powers of two."""
    *lead, rows, k = shape
    values = (torch.randn(shape, device=device) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = (0.2 + 1.6 * torch.rand(*lead, -(-rows // block_rows), -(-k // 128), device=device)) / 100
    return values, scales / k**0.5 if block_rows > 1 else scales


def float_weights(experts: int, hidden: int, intermediate: int, device: Device = "cpu") -> Pair:
    gate_up = torch.randn(experts, 2 * intermediate, hidden) / hidden**0.5
    down = torch.randn(experts, hidden, intermediate) / intermediate**0.5
    return gate_up.to(device), down.to(device)


def fp8_weights(experts: int, hidden: int, intermediate: int, device: Device = "cpu") -> tuple[Pair, Pair]:
    return (
        random_fp8(experts, 2 * intermediate, hidden, block_rows=128, device=device),
        random_fp8(experts, hidden, intermediate, block_rows=128, device=device),
    )


def tokens(
    count: int, hidden: int, experts: int, top_k: int, device: Device = "cpu", dtype: torch.dtype = torch.bfloat16
) -> tuple[Tensor, Tensor, Tensor]:
    """x, ids and weights. Ids repeat within a token, and some are -1."""
    x, ids = torch.randn(count, hidden).to(dtype), torch.randint(-1, experts, (count, top_k))
    return x.to(device), ids.to(device), torch.rand(count, top_k).to(device)


def strided(tensor: Tensor) -> Tensor:
    """The same numbers, with no axis contiguous and no alignment."""
    store = torch.zeros([2 * size + 1 for size in tensor.shape], dtype=tensor.dtype, device=tensor.device)
    return store[(slice(1, None, 2),) * tensor.dim()].copy_(tensor)
