"""The GEMMs' seeded inputs, and the calls to time. `deep_gemm` is `deep_gemm_baseline`, or None without DeepGEMM."""

import random
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from moe_kernels import (
    dense_gemm,
    dequantize,
    dequantize_weights,
    grouped_gemm,
    grouped_weight_gradient,
    weight_gradient,
)
from moe_kernels.backend import unsupported_reason
from moe_kernels.formats import BLOCK, Quantized, round_up
from moe_runtime.bench import humming_baseline, torch_baseline
from moe_runtime.bench.trial import OURS, Trial, has_baseline, random_fp8, relative_error

_TOLERANCE = 4e-3


def dense(m: int, n: int, k: int, device: torch.device, deep_gemm: ModuleType | None) -> Trial:
    x, weights = random_fp8((m, k), device), random_fp8((n, k), device, weights=True)
    out = torch.full((m, n), torch.nan, dtype=torch.bfloat16, device=device)
    calls = {
        OURS: partial(dense_gemm, x, weights, out),
        **({} if unsupported_reason(device) else {"cuBLAS": torch_baseline.dense(x, weights)}),
        **(deep_gemm.dense(x, weights) if deep_gemm else {}),
    }
    error = partial(relative_error, want=dequantize(x) @ dequantize_weights(weights).T)
    return Trial(calls, error, _TOLERANCE, 2 * m * n * k, (m + n) * k + 2 * m * n)


def _m_grouped(x: Quantized, weights: Quantized, counts: Tensor) -> Trial:
    sizes, (_, n, k) = counts.tolist(), weights[0].shape

    def split(rows: Tensor) -> list[Tensor]:
        return [rows[e, :size] for e, size in enumerate(sizes)] if rows.dim() == 3 else list(rows.split(sizes))

    groups = zip(zip(split(x[0]), split(x[1]), strict=True), zip(*weights, strict=True), strict=True)
    want = torch.cat([dequantize(rows) @ dequantize_weights(matrix).T for rows, matrix in groups])
    out = torch.full((*x[0].shape[:-1], n), torch.nan, dtype=torch.bfloat16, device=counts.device)
    humming = humming_baseline.grouped(x, weights, counts) if has_baseline("humming", counts.device) else {}
    return Trial(
        {OURS: partial(grouped_gemm, x, weights, counts, out), **humming},
        lambda got: relative_error(torch.cat(split(got)), want),
        _TOLERANCE,
        2 * sum(sizes) * n * k,
        sum(size > 0 for size in sizes) * n * k + sum(sizes) * (k + 2 * n),
    )


def _uneven_blocks(groups: int, total: int, device: torch.device) -> Tensor:
    """Sizes of 0.7 to 1.3 times the mean in whole blocks, so that no baseline has to compute padding."""
    draw = random.Random(0)
    shares = [draw.uniform(0.7, 1.3) for _ in range(groups)]
    ends = [round(total // BLOCK * sum(shares[:g]) / sum(shares)) * BLOCK for g in range(groups + 1)]
    return torch.tensor(ends, device=device).diff().int()


def contiguous(experts: int, m: int, n: int, k: int, device: torch.device, deep_gemm: ModuleType | None) -> Trial:
    counts = _uneven_blocks(experts, m, device)
    x, weights = random_fp8((m, k), device), random_fp8((experts, n, k), device, weights=True)
    trial = _m_grouped(x, weights, counts)
    trial.calls |= deep_gemm.contiguous(x, weights, counts) if deep_gemm else {}
    return trial


def masked(experts: int, mean: int, n: int, k: int, device: torch.device, deep_gemm: ModuleType | None) -> Trial:
    counts = (mean * (0.7 + 0.6 * torch.rand(experts))).int().to(device)
    x = random_fp8((experts, round_up(2 * mean, 256), k), device)
    weights = random_fp8((experts, n, k), device, weights=True)
    trial = _m_grouped(x, weights, counts)
    trial.calls |= deep_gemm.masked(x, weights, counts, mean) if deep_gemm else {}
    return trial


def wgrad(m: int, n: int, k: int, device: torch.device, deep_gemm: ModuleType | None) -> Trial:
    a, b, out = random_fp8((m, k), device), random_fp8((n, k), device), torch.empty(m, n, device=device)
    calls = {
        OURS: partial(weight_gradient, a, b, out, accumulate=True),
        **({} if unsupported_reason(device) else {"cuBLAS": torch_baseline.weight_gradient(a, b, out)}),
        **(deep_gemm.weight_gradient(a, b, out) if deep_gemm else {}),
    }
    error = partial(relative_error, want=(dequantize(a) @ dequantize(b).T).add_(k**0.5))
    return Trial(calls, error, _TOLERANCE, 2 * m * n * k, (m + n) * k + 8 * m * n, partial(out.fill_, k**0.5))


def k_grouped(groups: int, m: int, n: int, k: int, device: torch.device, deep_gemm: ModuleType | None) -> Trial:
    """Flat groups, the only memory layout that DeepGEMM takes."""
    sizes = _uneven_blocks(groups, groups * k, device)
    a, b = ((values.flatten(), scales) for values, scales in (random_fp8((r, groups * k), device) for r in (m, n)))
    out, want = torch.empty(groups, m, n, device=device), torch.full((groups, m, n), k**0.5, device=device)
    start = 0
    for target, size in zip(want, sizes.tolist(), strict=True):
        left, right = (
            dequantize(
                (v[start * len(s) :][: size * len(s)].view(-1, size), s[:, start // BLOCK :][:, : size // BLOCK])
            )
            for v, s in (a, b)
        )
        target.addmm_(left, right.T)
        start += size
    calls = {
        OURS: partial(grouped_weight_gradient, a, b, sizes, out, accumulate=True),
        **(deep_gemm.k_grouped(a, b, sizes, out) if deep_gemm else {}),
    }
    work = 2 * groups * m * n * k, groups * ((m + n) * k + 8 * m * n)
    return Trial(calls, partial(relative_error, want=want), _TOLERANCE, *work, partial(out.fill_, k**0.5))
