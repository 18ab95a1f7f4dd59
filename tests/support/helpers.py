"""Inputs, and oracles in plain FP32 that share no code with the product."""

import torch
from torch.nn.functional import silu

from internals import leased

FP8 = torch.float8_e4m3fn
CUDA = torch.device("cuda", 0)
FP8_ERROR = 0.075  # of a layer on random float weights: both weights and both activations are rounded
ACTIVATION_ERROR = 0.055  # the same, when the oracle has the rounded weights


def error(got, want):
    got, want = got.float().cpu(), want.float().cpu()
    assert got.shape == want.shape
    return float((got - want).norm() / want.norm().clamp(min=1e-30))


def same_bits(a, b):
    a, b = (t.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).cpu() for t in (a, b))
    return torch.equal(a, b)


def random_fp8(*shape, block_rows=1, device="cpu"):
    """(values, scales) with scales that differ widely and are no powers of two."""
    *lead, rows, k = shape
    values = (torch.randn(shape, device=device) * 100).clamp(-448, 448).to(FP8)
    scales = (0.2 + 1.6 * torch.rand(*lead, -(-rows // block_rows), -(-k // 128), device=device)) / 100
    return values, scales / k**0.5 if block_rows > 1 else scales


def numbers(pair, block_rows=1):
    values, scales = pair
    spread = scales.repeat_interleave(128, -1).repeat_interleave(block_rows, -2)
    return values.float() * spread[..., : values.shape[-2], : values.shape[-1]]


def float_weights(experts, hidden, intermediate, device="cpu"):
    gate_up = torch.randn(experts, 2 * intermediate, hidden) / hidden**0.5
    down = torch.randn(experts, hidden, intermediate) / intermediate**0.5
    return gate_up.to(device), down.to(device)


def fp8_weights(experts, hidden, intermediate, device="cpu"):
    return (
        random_fp8(experts, 2 * intermediate, hidden, block_rows=128, device=device),
        random_fp8(experts, hidden, intermediate, block_rows=128, device=device),
    )


def tokens(count, hidden, experts, top_k, device="cpu", dtype=torch.bfloat16):
    """x, ids and weights. Ids repeat within a token, and some are -1."""
    x, ids = torch.randn(count, hidden).to(dtype), torch.randint(-1, experts, (count, top_k))
    return x.to(device), ids.to(device), torch.rand(count, top_k).to(device)


def mlp_oracle(rows, gate_up, down):
    gate, up = (rows.float() @ gate_up.float().T).chunk(2, -1)
    return (silu(gate) * up) @ down.float().T


def layer_oracle(x, ids, weights, gate_up, down):
    out = torch.zeros(x.shape, device=x.device)
    for expert in range(len(down)):
        token, slot = (ids == expert).nonzero(as_tuple=True)
        out.index_add_(0, token, mlp_oracle(x[token], gate_up[expert], down[expert]) * weights[token, slot, None])
    return out


def strided(tensor):
    """The same numbers, with no axis contiguous and no alignment."""
    store = torch.zeros([2 * size + 1 for size in tensor.shape], dtype=tensor.dtype, device=tensor.device)
    return store[(slice(1, None, 2),) * tensor.dim()].copy_(tensor)


def poison(workspace, device):
    """Fills the workspace with bytes that are NaN as FP8, BF16 and FP32, and -1 as an index."""
    with leased(workspace, device) as arena:
        arena.block.fill_(255)


def capture(run, pool=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        out = run()
    return graph, out
