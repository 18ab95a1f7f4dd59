"""Launches cuda/sm90/mqa/mqa_logits.cu."""

import torch
from torch import Tensor

from moe_kernels.formats import PAGE_KEYS, ROW_ALIGNMENT, Quantized, contiguous, round_up, with_aligned_rows
from moe_kernels.jit.launch import SHARED_BYTES, loaded
from moe_kernels.jit.params.sm90 import MqaParams
from moe_kernels.launch_cache import mark_not_replayable
from moe_kernels.records import Ranges

_THREADS = 640
_WGMMA_HEADS = 128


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
    dense = out if out.stride(-1) == 1 or out.shape[-1] == 1 else contiguous(out)
    rows = q.flatten(1, 2)
    if rows.data_ptr() != q.data_ptr():  # a copy
        mark_not_replayable()
    rows, values, scales = with_aligned_rows(rows), with_aligned_rows(keys[0]), _readable(keys[1])
    params = MqaParams(
        q_map=device.tensor_map(rows, min(queries * heads, _WGMMA_HEADS)),
        key_map=device.tensor_map(values, PAGE_KEYS),
        scale_map=device.tensor_map(scales, 1, PAGE_KEYS),
        weights=weights,
        starts=ranges.starts,
        ends=ranges.ends,
        block_table=block_table,
        out=dense,
        sequences=sequences,
        queries=queries,
        keys=values.shape[1] if block_table is None else block_table.shape[1] * PAGE_KEYS,
        columns=out.shape[1],
        staggered=ranges.staggered,
        relative=ranges.relative,
        fill=fill,
        bf16=out.dtype == torch.bfloat16,
    )
    program = f"mqa_{heads}x{depth}{'' if block_table is None else '_paged'}"
    device.launch(program, "mqa_logits", params, device.sms(max_sms), _THREADS, SHARED_BYTES)
    if dense is not out:
        out.copy_(dense)
