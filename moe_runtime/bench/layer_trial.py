"""The whole layer's seeded inputs, and each rival's call."""

from collections.abc import Callable
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from moe_kernels import dequantize_weights
from moe_runtime.bench import torch_peer
from moe_runtime.bench.trial import OURS, Trial, random_fp8, relative_error
from moe_runtime.experts import Experts

TOP_K = 8


def layer(
    experts: int, hidden: int, intermediate: int, tokens: int, device: torch.device, deep_gemm: ModuleType | None
) -> Trial:
    """From BF16 tokens and mildly skewed routing to BF16 output, with every expert on this rank."""
    x = torch.randn(tokens, hidden, device=device, dtype=torch.bfloat16)
    scores, ids = (torch.randn(tokens, experts, device=device) + 0.3 * torch.randn(experts, device=device)).topk(TOP_K)
    inputs = x, ids.int(), scores.softmax(1)
    gate_up = random_fp8((experts, 2 * intermediate, hidden), device, weights=True)
    down = random_fp8((experts, hidden, intermediate), device, weights=True)
    dense = [torch.stack([dequantize_weights(p).bfloat16() for p in zip(*w, strict=True)]) for w in (gate_up, down)]
    rivals: dict[str, Callable[[], Tensor]] = {
        OURS: partial(Experts.from_local(gate_up, down, top_k=TOP_K, max_tokens=tokens), *inputs),
        "torch BF16": torch_peer.layer(*inputs, *dense),
        **(deep_gemm.layer(*inputs, gate_up, down) if deep_gemm else {}),
    }
    error = partial(relative_error, want=rivals["torch BF16"]().float())
    weights = 3 * hidden * intermediate
    return Trial(rivals, error, 0.055, 2 * ids.numel() * weights, len(ids.unique()) * weights + 4 * x.numel())
