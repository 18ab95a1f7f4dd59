"""The indexer's seeded inputs, in DeepSeek-V3.2's shape, and the calls to time. None of them fills with -inf."""

from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from moe_kernels import mqa_logits, paged_mqa_logits
from moe_kernels.formats import FP8, PAGE_KEYS
from moe_runtime.bench.trial import OURS, Trial, random_values, relative_error

_HEADS, _DEPTH = 64, 128
_TOLERANCE = 2e-3


def _row(q: Tensor, weights: Tensor, keys: Tensor, scales: Tensor) -> Tensor:
    return weights @ (q.float() @ keys.float().T).relu() * scales


def _trial(ours: partial[Tensor], want: dict[int, Tensor], logits: int, input_bytes: int) -> Trial:
    def error(got: Tensor) -> float:
        return relative_error(torch.cat([got[row, : len(w)] for row, w in want.items()]), torch.cat([*want.values()]))

    return Trial({OURS: ours}, error, _TOLERANCE, 2 * logits * _HEADS * _DEPTH, input_bytes + 4 * logits)


def contiguous(queries: int, length: int, device: torch.device, deep_gemm: ModuleType | None) -> Trial:
    """The last queries of one causal sequence. Every 31st is checked."""
    q, weights = random_values((queries, _HEADS, _DEPTH), device), torch.randn(queries, _HEADS, device=device)
    keys = random_values((length, _DEPTH), device), (0.5 + torch.rand(length, device=device)) / 140
    ends = torch.arange(length - queries + 1, length + 1, dtype=torch.int32, device=device)
    inputs = q, keys, weights, torch.zeros_like(ends), ends
    want = {i: _row(q[i], weights[i], *keys)[: length - queries + 1 + i] for i in range(queries - 1, 0, -31)}
    trial = _trial(partial(mqa_logits, *inputs, fill=False), want, int(ends.sum()), q.numel() + length * (_DEPTH + 4))
    trial.calls |= deep_gemm.logits(*inputs) if deep_gemm else {}
    return trial


def paged(batch: int, mean: int, next_n: int, device: torch.device, deep_gemm: ModuleType | None) -> Trial:
    """Contexts of 0.7 to 1.3 times the mean, in shuffled pages."""
    last = (mean * (0.7 + 0.6 * torch.rand(batch))).int()
    needed = (-(-last // PAGE_KEYS)).tolist()
    table = torch.nn.utils.rnn.pad_sequence([*torch.randperm(sum(needed)).split(needed)], True).int().to(device)
    keys = random_values((sum(needed), PAGE_KEYS, _DEPTH), device).view(torch.uint8)
    scales = (0.5 + torch.rand(len(keys), PAGE_KEYS, device=device)) / 140
    cache = torch.cat([keys.flatten(1), scales.view(torch.uint8)], 1).view(-1, PAGE_KEYS, 1, _DEPTH + 4)
    q = random_values((batch, next_n, _HEADS, _DEPTH), device)
    weights = torch.randn(batch * next_n, _HEADS, device=device)
    lengths = (last[:, None] - torch.arange(next_n).flip(0)).int()
    want = {}
    for row, length in enumerate(lengths.flatten().tolist()):
        pages = table[row // next_n]
        own = keys[pages].view(FP8).flatten(0, 1), scales[pages].flatten()
        want[row] = _row(q.flatten(0, 1)[row], weights[row], *own)[:length]
    inputs = q, cache, weights, lengths.to(device), table
    trial = _trial(partial(paged_mqa_logits, *inputs, fill=False), want, int(lengths.sum()), q.numel() + cache.numel())
    trial.calls |= deep_gemm.paged_logits(*inputs) if deep_gemm else {}
    return trial
