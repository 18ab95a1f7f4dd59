"""A model's random weights, and the ways in which tokens pick its experts."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from moe_kernels import dequantize_weights
from moe_kernels.formats import Quantized
from moe_runtime.bench.trial import random_fp8

TOP_K = 8
_ZIPF_EXPONENT = 1.2
WEIGHTS_SEED = 1000  # no case's seed, or the first rows of weights would repeat its tokens


class Weights(NamedTuple):
    gate_up: Quantized
    down: Quantized
    bf16: list[Tensor]  # both, dequantised


@functools.lru_cache(maxsize=2)  # most suites share two models
def model_weights(experts: int, hidden: int, intermediate: int, device: torch.device) -> Weights:
    """Seeded on their own, so that a case's inputs do not depend on which cases ran before it."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(WEIGHTS_SEED)
        gate_up = random_fp8((experts, 2 * intermediate, hidden), device, weights=True)
        down = random_fp8((experts, hidden, intermediate), device, weights=True)
    bf16 = [torch.stack([dequantize_weights(p).bfloat16() for p in zip(*w, strict=True)]) for w in (gate_up, down)]
    return Weights(gate_up, down, bf16)


def mild_routing(tokens: int, experts: int, device: torch.device, top_k: int = TOP_K) -> tuple[Tensor, Tensor]:
    """Expert ids and router weights, from normal scores with a small bias for each expert."""
    scores, ids = (torch.randn(tokens, experts, device=device) + 0.3 * torch.randn(experts, device=device)).topk(top_k)
    return ids.int(), scores.softmax(1)


def zipf_routing(tokens: int, experts: int, device: torch.device, top_k: int = TOP_K) -> tuple[Tensor, Tensor]:
    """Each token draws without replacement from experts whose popularity follows Zipf's law, in a random order."""
    popularity = (torch.randperm(experts, device=device) + 1.0) ** -_ZIPF_EXPONENT
    ids = torch.multinomial(popularity.repeat(tokens, 1), top_k)
    return ids.int(), torch.randn(tokens, top_k, device=device).softmax(1)
