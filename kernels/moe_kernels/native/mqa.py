"""Launches cuda/mqa.cu."""

import struct

import torch
from torch import Tensor

from moe_kernels.formats import PAGE_KEYS, ROW_ALIGNMENT, Quantized, round_up, with_aligned_rows
from moe_kernels.jit.launch import SHARED_BYTES, VIEW, loaded, view
from moe_kernels.records import Ranges

_PARAMS = struct.Struct("128s" * 3 + VIEW * 5 + "8i")
_THREADS = 640
_PRODUCT_HEADS = 128


def _readable(scales: Tensor) -> Tensor:
    if len(scales) == 1:  # a single row may have any pitch
        scales = scales.as_strided(scales.shape, (round_up(scales.shape[1], ROW_ALIGNMENT), scales.stride(1)))
    return with_aligned_rows(scales)


def mqa_logits(
    q: Tensor,
    keys: Quantized,
    weights: Tensor,
    ranges: Ranges,
    block_table: Tensor | None,
    out: Tensor,
    fill: bool,
    max_sms: int | None = None,
) -> None:
    device, (sequences, queries, heads, depth) = loaded(out.get_device()), q.shape
    dense = out if out.stride(-1) == 1 or out.shape[-1] == 1 else out.contiguous()
    rows, values, scales = with_aligned_rows(q.flatten(1, 2)), with_aligned_rows(keys[0]), _readable(keys[1])
    params = _PARAMS.pack(
        device.tensor_map(rows, min(queries * heads, _PRODUCT_HEADS)),
        device.tensor_map(values, PAGE_KEYS),
        device.tensor_map(scales, 1, PAGE_KEYS),
        *view(weights),
        *view(ranges.starts),
        *view(ranges.ends),
        *view(block_table),
        *view(dense, in_bytes=True),
        sequences,
        queries,
        values.shape[1] if block_table is None else block_table.shape[1] * PAGE_KEYS,
        out.shape[1],
        ranges.staggered,
        ranges.relative,
        fill,
        out.dtype == torch.bfloat16,
    )
    program = f"mqa_{heads}x{depth}{'' if block_table is None else '_paged'}"
    device.launch(program, "mqa_logits", params, device.sms(max_sms), _THREADS, SHARED_BYTES)
    if dense is not out:
        out.copy_(dense)
