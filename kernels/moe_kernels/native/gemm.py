"""Launches cuda/sm90/gemm/grouped_gemm.cu."""

from torch import Tensor

from moe_kernels import tiles
from moe_kernels.formats import GateUp, Quantized, blocks, contiguous, has_aligned_ends, with_aligned_rows
from moe_kernels.jit.launch import SHARED_BYTES, loaded
from moe_kernels.jit.params.sm90 import GemmParams, Rows
from moe_kernels.records import Runs

_THREADS = 384
_TILE_ROWS, _SLAB_ROWS = 128, 16


def _launch(
    program: str,
    x: Quantized,
    halves: GateUp,
    counts: Tensor | Runs | None,
    out: Tensor,
    out_scales: Tensor | None = None,
    row_weights: Tensor | None = None,
    max_sms: int | None = None,
    row_to_token: Tensor | None = None,
    saved: Quantized | tuple[None, None] = (None, None),
) -> None:
    sizes, starts, owners = counts if isinstance(counts, Runs) else (counts, None, None)
    runs = 1 if sizes is None else sizes.shape[0]
    if not out.numel() or not runs:
        return
    device = loaded(out.get_device())
    rows, first = with_aligned_rows(x[0]), with_aligned_rows(halves.gate[0])
    k_blocks = blocks(rows.shape[-1])
    if out_scales is None:
        weight_maps = [device.tensor_map(first, w // 2, 0, tiles.reads_ahead(k_blocks, w)) for w in tiles.WIDTHS]
    else:
        second = with_aligned_rows(halves.up[0])
        weight_maps = [device.tensor_map(half, _TILE_ROWS, 0, tiles.reads_ahead(k_blocks)) for half in (first, second)]
        weight_maps += b"", b""
    out_aligned = has_aligned_ends(out)
    ctas = device.sms(max_sms) // 2 * 2
    columns, costs = out.shape[-1], tiles.tile_costs(k_blocks)
    params = GemmParams(
        x_map=device.tensor_map(rows, _TILE_ROWS),
        x_slab_map=device.tensor_map(rows, _SLAB_ROWS),
        w_map=weight_maps,
        out_map=device.tensor_map(out, _SLAB_ROWS) if out_aligned else b"",
        x_scales=x[1],
        w_scales=(halves.gate[1], halves.up[1]),
        out=out,
        out_scales=out_scales,
        row_weights=row_weights,
        counts=sizes,
        starts=starts,
        owners=owners,
        runs=runs,
        capacity=out.shape[-2],
        masked=rows.dim() == 3,
        columns=columns,
        k_blocks=k_blocks,
        up_offset=halves.up_offset,
        out_aligned=out_aligned,
        rows_read_once=tiles.rows_read_once(k_blocks),
        column_tiles=[-(-columns // width) for width in tiles.WIDTHS],
        tile_costs=costs[:-1],
        short_tile_cost=costs[-1],
        x=Rows(data=rows, row_to_token=row_to_token, pitch=0 if row_to_token is None else rows.stride(0)),
        saved=saved[0],
        saved_scales=saved[1],
    )
    device.launch(program, "grouped_gemm", params, ctas, _THREADS, SHARED_BYTES)


def bf16_gemm(x: Quantized, weights: Quantized, counts: Tensor | Runs | None, out: Tensor, max_sms: int | None) -> None:
    """`grouped_gemm`, or without counts a dense GEMM."""
    dense = out if out.stride(-1) == 1 else contiguous(out)
    _launch("gemm", x, GateUp(weights, weights), counts, dense, max_sms=max_sms)
    if dense is not out:
        out.copy_(dense)


def grouped_gemm(
    x: Quantized,
    weights: Quantized,
    counts: Tensor | Runs,
    out: Tensor,
    batch_invariant: bool = False,
    max_sms: int | None = None,
) -> None:
    bf16_gemm(x, weights, counts, out, max_sms)


def grouped_swiglu(
    x: Quantized,
    weights: GateUp,
    counts: Tensor,
    row_weights: Tensor | None,
    out: Quantized,
    batch_invariant: bool = False,
    row_to_token: Tensor | None = None,
    saved: Quantized | None = None,
) -> None:
    program = "swiglu_straddling" if weights.up_offset else "swiglu" if row_to_token is None else "swiglu_gathering"
    program = program if saved is None else f"{program}_saving"
    _launch(program, x, weights, counts, *out, row_weights, row_to_token=row_to_token, saved=saved or (None, None))
