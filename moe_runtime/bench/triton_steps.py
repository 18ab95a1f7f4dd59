"""The steps around DeepGEMM's two GEMMs in a layer, one tight Triton kernel each, and a quantiser for HPC-Ops.

DeepGEMM's scales are column-major, as it reads them fastest.
"""

import triton
import triton.language as tl


@triton.jit
def claim_offsets(ids: tl.tensor, counts: tl.tensor, offsets: tl.tensor, slots: tl.tensor) -> None:
    """Counts each expert's slots, and gives each slot its offset among that expert's rows."""
    i = tl.program_id(0) * 256 + tl.arange(0, 256)
    live = i < slots
    tl.store(offsets + i, tl.atomic_add(counts + tl.load(ids + i, live, 0), 1, live, sem="relaxed"), live)


@triton.jit
def store_fp8(
    v: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    block: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    PER_EXPERT: tl.constexpr,
) -> None:
    scale = tl.maximum(tl.max(tl.abs(v), 1), 1e-10) / 448
    tl.store(
        out + row.to(tl.int64) * WIDTH + block[:, None] * 128 + tl.arange(0, 128),
        (v * (1 / scale)[:, None]).to(tl.float8e4nv),
        block[:, None] < WIDTH // 128,
    )
    base = row // rows * rows * (WIDTH // 128) + row % rows if PER_EXPERT else row
    tl.store(scales + base + block * rows, scale, block < WIDTH // 128)


@triton.jit
def quantize(x: tl.tensor, out: tl.tensor, scales: tl.tensor, H: tl.constexpr) -> None:
    """With row-major scales: each token counts as an expert with one row."""
    token, block = tl.program_id(0), tl.program_id(1) * 8 + tl.arange(0, 8)
    v = tl.load(x + token * H + block[:, None] * 128 + tl.arange(0, 128)).to(tl.float32)
    store_fp8(v, out, scales, token, block, 1, H, True)


@triton.jit
def scatter(
    x: tl.tensor,
    ids: tl.tensor,
    counts: tl.tensor,
    offsets: tl.tensor,
    slot_to_row: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    H: tl.constexpr,
    E: tl.constexpr,
    TOP_K: tl.constexpr,
    MASKED: tl.constexpr,
) -> None:
    token, block = tl.program_id(0), tl.program_id(1) * 8 + tl.arange(0, 8)
    v = tl.load(x + token * H + block[:, None] * 128 + tl.arange(0, 128)).to(tl.float32)
    count = tl.load(counts + tl.arange(0, E))
    padded = tl.cdiv(count, 128) * 128
    start = tl.arange(0, E) * rows if MASKED else tl.cumsum(padded, 0) - padded
    if token + tl.program_id(1) == 0:
        tl.store(ends + tl.arange(0, E), start + count)
    for k in tl.static_range(TOP_K):
        first = tl.sum(tl.where(tl.arange(0, E) == tl.load(ids + token * TOP_K + k), start, 0))
        row = first + tl.load(offsets + token * TOP_K + k)
        tl.store(slot_to_row + token * TOP_K + k, row)
        store_fp8(v, out, scales, row, block, rows, H, MASKED)


@triton.jit
def swiglu(
    h: tl.tensor,
    slot_to_row: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
    MASKED: tl.constexpr,
) -> None:
    row, block = tl.load(slot_to_row + tl.program_id(0)), tl.arange(0, BLOCKS)
    at, live = (
        h + row.to(tl.int64) * 2 * WIDTH + block[:, None] * 128 + tl.arange(0, 128),
        block[:, None] < WIDTH // 128,
    )
    gate = tl.load(at, live, 0).to(tl.float32)
    store_fp8(
        gate * tl.sigmoid(gate) * tl.load(at + WIDTH, live, 0).to(tl.float32),
        out,
        scales,
        row,
        block,
        rows,
        WIDTH,
        MASKED,
    )


@triton.jit
def swiglu_tile(
    h: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """One block of columns in several rows, so that their scales are neighbours."""
    block = tl.program_id(0)
    start, column = row.to(tl.int64)[:, None] * WIDTH, block * 128 + tl.arange(0, 128)[None, :]
    gate = tl.load(h + 2 * start + column, live[:, None], 0).to(tl.float32)
    up = tl.load(h + 2 * start + WIDTH + column, live[:, None], 0).to(tl.float32)
    v = gate * tl.sigmoid(gate) * up
    scale = tl.maximum(tl.max(tl.abs(v), 1), 1e-10) / 448
    tl.store(out + start + column, (v * (1 / scale)[:, None]).to(tl.float8e4nv), live[:, None])
    tl.store(scales + block * rows + row, scale, live)


@triton.jit
def swiglu_contiguous(
    h: tl.tensor,
    owners: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(1) * TILE + tl.arange(0, TILE)
    swiglu_tile(h, out, scales, row, tl.load(owners + row) >= 0, rows, WIDTH)


@triton.jit
def swiglu_masked(
    h: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    expert = tl.program_id(2)
    count, base = tl.load(counts + expert), expert.to(tl.int64) * rows * WIDTH
    for first in range(tl.program_id(1) * TILE, count, tl.num_programs(1) * TILE):
        row = first + tl.arange(0, TILE)
        swiglu_tile(h + 2 * base, out + base, scales + expert * rows * (WIDTH // 128), row, row < count, rows, WIDTH)
