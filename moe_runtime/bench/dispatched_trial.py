"""The FP8 rows that DeepEP hands to one rank of eight, and the calls to time."""

from collections.abc import Callable
from functools import partial
from types import ModuleType

import torch
from torch import Tensor
from torch.nn.functional import silu

from moe_kernels import dequantize
from moe_kernels.formats import Quantized
from moe_runtime.bench.model_inputs import mild_routing, model_weights
from moe_runtime.bench.trial import OURS, Trial, aligned_places, random_fp8, relative_error
from moe_runtime.mlp.expert_mlp import expert_mlp
from moe_scheduling.workspace import Workspace

_RANKS, _MAX_DECODE_TOKENS = 8, 128
_TOLERANCE = 0.04


def _live(rows: Tensor, counts: Tensor) -> list[Tensor]:
    """Each expert's rows, from the masked layout or a sorted one, with or without DeepGEMM's gaps."""
    sizes = counts.tolist()
    if rows.dim() == 3:
        return [rows[expert, :size] for expert, size in enumerate(sizes)]
    return list((rows if len(rows) == sum(sizes) else rows[aligned_places(counts)]).split(sizes))


def _in_bf16(rows: Quantized, counts: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    results = []
    for values, scales, first, second in zip(*(_live(part, counts) for part in rows), gate_up, down, strict=True):
        gate, up = (dequantize((values, scales)).bfloat16() @ first.T).float().chunk(2, 1)
        results.append((silu(gate) * up).bfloat16() @ second.T)
    return torch.cat(results).float()


def dispatched(
    experts: int,
    hidden: int,
    intermediate: int,
    tokens: int,
    device: torch.device,
    deep_gemm: ModuleType | None,
    masked: bool = False,
) -> Trial:
    """Every rank has `experts` experts and sends `tokens` tokens. `masked` is DeepEP's low-latency mode."""
    ids, _ = mild_routing(_RANKS * tokens, _RANKS * experts, device)
    counts = ids.flatten().bincount(minlength=experts)[:experts].int()
    total = int(counts.sum())
    rows = random_fp8((experts, _RANKS * _MAX_DECODE_TOKENS, hidden) if masked else (total, hidden), device)
    gate_up, down, bf16 = model_weights(experts, hidden, intermediate, device)
    inputs = rows, gate_up, down, counts
    out = torch.full(rows[0].shape, torch.nan, dtype=torch.bfloat16, device=device)
    ours = partial(expert_mlp, *inputs, out=out, workspace=Workspace(), expected_rows=total // experts)
    calls: dict[str, Callable[[], Tensor]] = {OURS: ours}
    if deep_gemm:
        calls |= (deep_gemm.masked_mlp if masked else deep_gemm.contiguous_mlp)(*inputs)
    want, weights = _in_bf16(rows, counts, *bf16), 3 * hidden * intermediate
    work = 2 * total * weights, int(counts.count_nonzero()) * weights + 3 * total * hidden
    return Trial(calls, lambda got: relative_error(torch.cat(_live(got, counts)), want), _TOLERANCE, *work)
