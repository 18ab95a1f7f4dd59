"""The logits of DeepSeek-V3.2's indexer, where all heads share one key:

    out[i, j] = scale[j] * sum over h of weights[i, h] * relu(q[i, h] . key[j])

`q` is FP8 with 32 or 64 heads of size 32, 64 or 128; its scales belong in `weights`. `out` is FP32 (the default) or
BF16, and ranges are cut to its columns and to the keys. Outside a query's range `fill` writes -inf; without it
nothing is written there.
"""

from typing import Any

import torch
from torch import Tensor

from moe_kernels import checks
from moe_kernels.backend import kernels_for
from moe_kernels.formats import FLOATS, FP8, INDEXER_DEPTHS, INDEXER_HEADS, INTEGERS, PAGE_KEYS, Quantized
from moe_kernels.records import Ranges

_OUT_TYPES = torch.float32, torch.bfloat16


def _check_q(q: Any, *lead: str) -> Tensor:
    q = checks.check_tensor("q", q, (FP8,), (*lead, "heads", "D"))
    checks.check_choice("q's number of heads", q.shape[-2], INDEXER_HEADS)
    checks.check_choice("q's head size", q.shape[-1], INDEXER_DEPTHS)
    return q


def _check_indices(name: str, value: Any, q: Tensor, *shapes: checks.Shape) -> Tensor:
    return checks.as_int32(checks.check_tensor(name, value, INTEGERS, *shapes, device=q.device))


def _split_pages(cache: Tensor) -> Quantized:
    """Views of the keys, [pages, 64, D], and of their scales."""
    pages, depth = cache.flatten(1), cache.shape[-1] - 4
    if pages.stride(1) != 1 or pages.stride(0) % 4 or pages.storage_offset() % 4:
        pages = pages.clone(memory_format=torch.contiguous_format)
    values, scales = pages.split([PAGE_KEYS * depth, PAGE_KEYS * 4], 1)
    return values.view(FP8).unflatten(1, (PAGE_KEYS, depth)), scales.view(torch.float32)


def _check_pages(block_table: Tensor, lengths: Tensor, pages: int) -> None:
    """Only on the CPU: on a GPU the host would have to wait for the values."""
    if block_table.device.type != "cpu" or not lengths.numel():
        return
    longest, capacity = lengths.amax(1), block_table.shape[1] * PAGE_KEYS
    if longest.max() > capacity:
        raise ValueError(f"context_lens holds {int(longest.max())}; block_table has room for {capacity} keys")
    used = block_table[torch.arange(0, capacity, PAGE_KEYS) < longest[:, None]]
    if len(wrong := used[(used < 0) | (used >= pages)]):
        raise ValueError(f"block_table holds {int(wrong[0])} inside a context; pages must be in [0, {pages})")


def _compute(
    q: Tensor,
    keys: Quantized,
    weights: Tensor,
    ranges: Ranges,
    block_table: Tensor | None,
    out: Tensor | None,
    fill: bool,
    max_sms: int | None,
) -> Tensor:
    checks.check_max_sms(max_sms)
    rows, length = q.shape[0] * q.shape[1], keys[0].shape[1] * (1 if block_table is None else block_table.shape[1])
    weights = checks.check_tensor("weights", weights, FLOATS, (rows, q.shape[2]), device=q.device)
    out = checks.check_out(out, (rows, length if out is None else "columns"), q.device, _OUT_TYPES)
    if out.numel() and length and len(keys[0]):
        weights = weights.detach().float().unflatten(0, q.shape[:2])
        kernels_for(q.device).mqa_logits(q, keys, weights, ranges, block_table, out, bool(fill), max_sms)
    elif fill:
        out.fill_(-torch.inf)
    return out


def mqa_logits(
    q: Tensor,
    keys: Quantized,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    out: Tensor | None = None,
    *,
    fill: bool = True,
    relative: bool = False,
    max_sms: int | None = None,
) -> Tensor:
    """The logits of query i for the keys from starts[i] up to ends[i].

    q: [S, heads, D]. keys: ([L, D], scales [L]). weights: [S, heads]. starts, ends: [S].
    out: [S, columns], by default [S, L]. With `relative`, key j goes to column j - starts[i].
    """
    q = _check_q(q, "S")
    values, scales = checks.check_pair("keys", keys)
    values = checks.check_tensor("keys[0]", values, (FP8,), ("L", q.shape[-1]), device=q.device)
    scales = checks.check_tensor("keys[1]", scales, (torch.float32,), (len(values),), device=q.device)
    starts, ends = _check_indices("starts", starts, q, (len(q),)), _check_indices("ends", ends, q, (len(q),))
    ranges = Ranges(starts[None], ends[None], relative=bool(relative))
    return _compute(q[None], (values[None], scales[None]), weights, ranges, None, out, fill, max_sms)


def paged_mqa_logits(
    q: Tensor,
    cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    out: Tensor | None = None,
    *,
    fill: bool = True,
    max_sms: int | None = None,
) -> Tensor:
    """The logits of each sequence's next_n queries for its keys in a paged cache.

    q: [B, next_n, heads, D]. weights: [B x next_n, heads]. block_table: [B, pages].
    cache: uint8 [pages, 64, 1, D + 4], where a page holds 64 keys and then their 64 FP32 scales.
    context_lens: [B, next_n]; or [B], the last query's, with one key fewer for each query before it.
    out: [B x next_n, columns], by default as wide as the block table.
    """
    q = _check_q(q, "B", "next_n")
    batch, next_n, _, depth = q.shape
    cache = checks.check_tensor("cache", cache, (torch.uint8, FP8), ("pages", PAGE_KEYS, 1, depth + 4), device=q.device)
    lengths = _check_indices("context_lens", context_lens, q, (batch, next_n), (batch,))
    block_table = _check_indices("block_table", block_table, q, (batch, "pages"))
    staggered = lengths.dim() == 1
    ranges = Ranges(None, lengths[:, None].expand(batch, next_n) if staggered else lengths, staggered)
    _check_pages(block_table, ranges.ends, len(cache))
    return _compute(q, _split_pages(cache.view(torch.uint8)), weights, ranges, block_table, out, fill, max_sms)
