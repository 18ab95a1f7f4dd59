"""What is measured: the shapes, their seeded inputs, and each rival's call."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from moe_kernels import dequantize, dequantize_weights, grouped_gemm
from moe_kernels.formats import BLOCK, FP8, Quantized
from moe_runtime.bench import torch_peer
from moe_runtime.experts import Experts

OURS = "moe-runtime"
TOP_K = 8


@dataclass
class Trial:
    rivals: dict[str, Callable[[], Tensor]]  # a peer's settings are named "peer/setting"
    error: Callable[[Tensor], float]  # of a rival's result, as relative L2
    tolerance: float
    flops: int
    bytes: int  # each input read once and each output written once


@dataclass
class Case:
    suite: str
    name: str
    build: Callable[[torch.device, ModuleType | None], Trial]  # takes `deep_gemm_peer` where that is installed


def _random_fp8(shape: tuple[int, ...], device: torch.device, weights: bool = False) -> Quantized:
    """Normal values with uneven scales; weights keep a row's variance."""
    *lead, rows, depth = shape
    values = torch.empty(shape, device=device, dtype=FP8)
    for part in values.view(-1, rows, depth):
        part.copy_((torch.randn(rows, depth, device=device) * 140).clamp_(-448, 448))
    scales = (0.5 + torch.rand(*lead, rows // BLOCK if weights else rows, depth // BLOCK, device=device)) / 140
    return values, scales / depth**0.5 if weights else scales


def _relative_error(got: Tensor, want: Tensor) -> float:
    return float((got.float() - want).norm() / want.norm())


def _gemm_trial(x: Quantized, weights: Quantized, counts: Tensor) -> Trial:
    sizes, (_, n, k) = counts.tolist(), weights[0].shape

    def split(rows: Tensor) -> list[Tensor]:
        return [rows[e, :size] for e, size in enumerate(sizes)] if rows.dim() == 3 else list(rows.split(sizes))

    rows = [dequantize(pair) for pair in zip(split(x[0]), split(x[1]), strict=True)]
    dense = [dequantize_weights(pair) for pair in zip(*weights, strict=True)]
    want = torch.cat([part @ matrix.T for part, matrix in zip(rows, dense, strict=True)])
    out = torch.full((*x[0].shape[:-1], n), torch.nan, dtype=torch.bfloat16, device=counts.device)
    return Trial(
        {OURS: partial(grouped_gemm, x, weights, counts, out)},
        lambda got: _relative_error(torch.cat(split(got)), want),
        4e-3,
        2 * sum(sizes) * n * k,
        sum(size > 0 for size in sizes) * n * k + sum(sizes) * (k + 2 * n),
    )


def _contiguous(experts: int, m: int, n: int, k: int, device: torch.device, deep_gemm: ModuleType | None) -> Trial:
    """Uneven groups of whole 128-row tiles, so that a peer that needs alignment computes no padding."""
    draw = random.Random(0)
    shares = [draw.uniform(0.7, 1.3) for _ in range(experts)]
    ends = [round(m // BLOCK * sum(shares[:e]) / sum(shares)) * BLOCK for e in range(experts + 1)]
    counts = torch.tensor(ends, device=device).diff().int()
    x, weights = _random_fp8((m, k), device), _random_fp8((experts, n, k), device, weights=True)
    trial = _gemm_trial(x, weights, counts)
    trial.rivals |= deep_gemm.contiguous(x, weights, counts) if deep_gemm else {}
    return trial


def _masked(experts: int, mean: int, n: int, k: int, device: torch.device, deep_gemm: ModuleType | None) -> Trial:
    x, weights = _random_fp8((experts, 256, k), device), _random_fp8((experts, n, k), device, weights=True)
    counts = (mean * (0.7 + 0.6 * torch.rand(experts, device=device))).int()
    trial = _gemm_trial(x, weights, counts)
    trial.rivals |= deep_gemm.masked(x, weights, counts, mean) if deep_gemm else {}
    return trial


def _layer(
    experts: int, hidden: int, intermediate: int, tokens: int, device: torch.device, deep_gemm: ModuleType | None
) -> Trial:
    """From BF16 tokens and mildly skewed routing to BF16 output, with every expert on this rank."""
    x = torch.randn(tokens, hidden, device=device, dtype=torch.bfloat16)
    scores, ids = (torch.randn(tokens, experts, device=device) + 0.3 * torch.randn(experts, device=device)).topk(TOP_K)
    inputs = x, ids.int(), scores.softmax(1)
    gate_up = _random_fp8((experts, 2 * intermediate, hidden), device, weights=True)
    down = _random_fp8((experts, hidden, intermediate), device, weights=True)
    dense = [torch.stack([dequantize_weights(p).bfloat16() for p in zip(*w, strict=True)]) for w in (gate_up, down)]
    rivals: dict[str, Callable[[], Tensor]] = {
        OURS: partial(Experts.from_local(gate_up, down, top_k=TOP_K, max_tokens=tokens), *inputs),
        "torch BF16": torch_peer.layer(*inputs, *dense),
        **(deep_gemm.layer(*inputs, gate_up, down) if deep_gemm else {}),
    }
    error = partial(_relative_error, want=rivals["torch BF16"]().float())
    weights = 3 * hidden * intermediate
    return Trial(rivals, error, 0.055, 2 * ids.numel() * weights, len(ids.unique()) * weights + 4 * x.numel())


_CONTIGUOUS = [
    (4, 35584, 4096, 7168),
    (4, 36096, 7168, 2048),
    (32, 32768, 4096, 7168),
    (128, 32768, 1536, 2048),
    (128, 32768, 2048, 768),
]
_MASKED = [
    (32, 8, 4096, 7168),
    (32, 24, 4096, 7168),
    (32, 24, 7168, 2048),
    (128, 8, 1536, 2048),
    (128, 8, 2048, 768),
    (4, 24, 4096, 7168),
]
_MODELS = {"deepseek-v3/ep8": (32, 7168, 2048), "qwen3-30b-a3b": (128, 2048, 768)}


def all_cases(hopper: bool) -> list[Case]:
    """The published shapes on Hopper; small ones where the reference has to run them."""
    contiguous, masked = (_CONTIGUOUS, _MASKED) if hopper else ([(4, 1024, 512, 512)], [(8, 8, 512, 512)])
    models, batches = (_MODELS, (1, 16, 128, 1024, 8192)) if hopper else ({"granite-1b": (32, 1024, 512)}, (1, 128))
    return [
        *(Case("contiguous", "g={} m={} n={} k={}".format(*s), partial(_contiguous, *s)) for s in contiguous),
        *(Case("masked", "g={} m~{} n={} k={}".format(*s), partial(_masked, *s)) for s in masked),
        *(Case("layer", f"{m}, {t} tokens", partial(_layer, *s, t)) for m, s in models.items() for t in batches),
    ]
