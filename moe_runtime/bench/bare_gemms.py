"""The six GEMMs of a training step by DeepGEMM, with nothing around them. `library` is the `deep_gemm` module."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moe_kernels import dequantize, dequantize_weights
from moe_kernels.formats import BLOCK, Quantized
from moe_runtime.bench.trial import Trial, aligned_places, random_fp8, relative_error

_TOLERANCE = 4e-3


def _settings(library: Any, calls: dict[str, Callable[[], Any]], out: Tensor) -> dict[str, Callable[[], Tensor]]:
    def run(call: Callable[[], Any], pdl: bool) -> Tensor:
        library.set_pdl(pdl)
        call()
        return out

    return {name + "+pdl" * pdl: partial(run, call, pdl) for name, call in calls.items() for pdl in (False, True)}


def _spans(counts: Tensor) -> list[slice]:
    """Each expert's rows with their padding, once every expert starts on a multiple of 128."""
    padded = counts + -counts % BLOCK
    return [slice(end - size, end) for end, size in zip(padded.cumsum(0).tolist(), padded.tolist(), strict=True)]


def _checked(counts: Tensor) -> list[int]:
    """The first and the last expert with rows."""
    return counts.nonzero()[[0, -1], 0].tolist()


def _m_grouped(library: Any, counts: Tensor, n: int, k: int) -> Trial:
    device, spans, sizes = counts.device, _spans(counts), counts.tolist()
    x, weights = random_fp8((spans[-1].stop, k), device), random_fp8((len(counts), n, k), device, weights=True)
    owners = counts.new_full((len(x[0]),), -1)
    owners[aligned_places(counts)] = torch.arange(len(counts), device=device).repeat_interleave(counts).int()
    x[0].view(torch.uint8).masked_fill_(owners[:, None] < 0, 0)
    ends = counts + counts.new_tensor([span.start for span in spans])
    out = torch.empty(len(x[0]), n, dtype=torch.bfloat16, device=device)
    gemm, mean = partial(library.m_grouped_fp8_gemm_nt_contiguous, x, weights, out), max(1, sum(sizes) // len(sizes))
    calls: dict[str, Callable[[], Any]] = {
        "ids": partial(gemm, owners),
        "ends": partial(gemm, ends, use_psum_layout=True, expected_m_for_psum_layout=mean),
    }
    rows = {e: slice(spans[e].start, spans[e].start + sizes[e]) for e in _checked(counts)}
    want = torch.cat(
        [dequantize((x[0][r], x[1][r])) @ dequantize_weights((weights[0][e], weights[1][e])).T for e, r in rows.items()]
    )
    return Trial(
        _settings(library, calls, out),
        lambda got: relative_error(torch.cat([got[r] for r in rows.values()]), want),
        _TOLERANCE,
        2 * sum(sizes) * n * k,
        len(sizes) * n * k + sum(sizes) * (k + 2 * n),
        partial(out.fill_, torch.nan),
    )


def _k_grouped(library: Any, counts: Tensor, m: int, n: int) -> Trial:
    """On Hopper it takes only groups of whole blocks, and only adds into FP32."""
    device, spans, sizes = counts.device, _spans(counts), counts.tolist()
    padded = [span.stop - span.start for span in spans]
    a, b = ((v.flatten(), s) for v, s in (random_fp8((rows, sum(padded)), device) for rows in (m, n)))

    def group(operand: Quantized, expert: int) -> Quantized:
        (values, scales), start, stop = operand, spans[expert].start, spans[expert].stop
        rows = len(scales)
        return values[start * rows : stop * rows].view(rows, stop - start), scales[:, start // BLOCK : stop // BLOCK]

    for expert, size in enumerate(sizes):
        for operand in a, b:
            group(operand, expert)[0].view(torch.uint8)[:, size:] = 0
    out, checked = torch.empty(len(sizes), m, n, device=device), _checked(counts)
    want = torch.stack([dequantize(group(a, expert)) @ dequantize(group(b, expert)).T for expert in checked])
    call = partial(library.k_grouped_fp8_gemm_nt_contiguous, a, b, out, padded, counts.new_tensor(padded), out)
    return Trial(
        _settings(library, {"k-grouped": call}, out),
        lambda got: relative_error(got[checked], want),
        _TOLERANCE,
        2 * sum(sizes) * m * n,
        sum(sizes) * (m + n) + 8 * out.numel(),
        out.zero_,
    )


def six_gemms(library: Any, counts: Tensor, hidden: int, intermediate: int) -> dict[str, Callable[[], Trial]]:
    """Builders of each GEMM's trial, in a step's order. Operands are random, and expert e has counts[e] rows."""
    by_rows, by_depth = partial(_m_grouped, library, counts), partial(_k_grouped, library, counts)
    return {
        "gate_up forward": partial(by_rows, 2 * intermediate, hidden),
        "down forward": partial(by_rows, hidden, intermediate),
        "down data gradient": partial(by_rows, intermediate, hidden),
        "down weight gradient": partial(by_depth, hidden, intermediate),
        "gate_up data gradient": partial(by_rows, hidden, 2 * intermediate),
        "gate_up weight gradient": partial(by_depth, 2 * intermediate, hidden),
    }
