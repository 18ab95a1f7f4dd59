"""Launches cuda/sm90/gemm/grouped_gemm.cu."""

from collections.abc import Callable

from torch import Tensor

from moe_kernels import tiles
from moe_kernels.activations import SWIGLU
from moe_kernels.formats import (
    Down,
    Fp8Weight,
    GateUp,
    Quantized,
    blocks,
    contiguous,
    has_aligned_ends,
    with_aligned_rows,
)
from moe_kernels.jit import programs
from moe_kernels.jit.launch import SHARED_BYTES, loaded
from moe_kernels.jit.params.sm90 import GemmParams, Relay, Rows, Staging
from moe_kernels.native.feeder import NO_FEED, Filling
from moe_kernels.native.terms import Terms, gate_of
from moe_kernels.native.weight_maps import WeightMaps
from moe_kernels.records import PermutedRows, Runs, WeightSource

_THREADS, _PACKED_THREADS = 384, 512
_TILE_ROWS, _SLAB_ROWS = 128, 16
_NO_STAGING = Staging(rows=None, arrived=None, pitch=0, batch=0, span_bits=0, first_row=0, ahead=0)
_NO_RELAY = Relay(progress=None, column_tiles=0)


def _prepare(
    program: str,
    x: Quantized,
    weights: GateUp | Down,
    counts: Tensor | Runs | None,
    out: Tensor,
    out_scales: Tensor | None = None,
    row_weights: Tensor | None = None,
    max_sms: int | None = None,
    row_to_token: Tensor | None = None,
    saved: Quantized | tuple[None, None] = (None, None),
    relay: Relay = _NO_RELAY,
    staged: tuple[Tensor, Staging] | None = None,
    source: WeightSource | None = None,
) -> Callable[[], object]:
    """Makes any copies that the kernel needs, and returns its launch, which keeps them alive."""
    sizes, starts, owners = counts if isinstance(counts, Runs) else (counts, None, None)
    runs = 1 if sizes is None else sizes.shape[0]
    if not out.numel() or not runs:
        return lambda: None
    device = loaded(out.get_device())
    halves, up_offset, activation, _ = weights if isinstance(weights, GateUp) else ((weights.weight,), 0, SWIGLU, None)
    rows, maps, terms = with_aligned_rows(x[0]), WeightMaps(halves), Terms(weights)
    k_blocks = blocks(rows.shape[-1])
    if len(halves) == 1:
        weight_maps = [maps.values(0, w // 2, maps.is_packed or tiles.reads_ahead(k_blocks, w)) for w in tiles.WIDTHS]
    else:
        weight_maps = [maps.values(half, _TILE_ROWS, maps.is_packed or tiles.reads_ahead(k_blocks)) for half in (0, 1)]
        weight_maps += b"", b""
    out_aligned = has_aligned_ends(out)
    ctas, filling = device.sms(max_sms) // 2 * 2, None
    if source and sizes is not None:
        filling = Filling(source, sizes, ctas, may_feed=weights.bias is None)
        ctas -= filling.taken_sms
    columns, costs = out.shape[-1], tiles.tile_costs(k_blocks)
    pitch = 0 if row_to_token is None else rows.stride(0)
    boxed, staging = staged or (rows, _NO_STAGING)
    params = GemmParams(
        x_map=device.tensor_map(boxed, _TILE_ROWS),
        x_slab_map=device.tensor_map(boxed, _SLAB_ROWS),
        w_map=weight_maps,
        out_map=device.tensor_map(out, _SLAB_ROWS) if out_aligned else b"",
        group_maps=maps.groups,
        x_scales=x[1],
        w_scales=maps.scales,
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
        up_offset=up_offset,
        out_aligned=out_aligned,
        rows_read_once=tiles.rows_read_once(k_blocks, maps.pitch),
        column_tiles=[-(-columns // width) for width in tiles.WIDTHS],
        tile_costs=costs[:-1],
        short_tile_cost=costs[-1],
        x=Rows(data=rows, row_to_token=row_to_token, pitch=pitch, depth=rows.shape[-1]),
        staging=staging,
        relay=relay,
        saved=saved[0],
        saved_scales=saved[1],
        terms=terms.packed,
        gate=gate_of(activation),
        feed=filling.feed if filling else NO_FEED,
    )

    def launch(_alive: object = (rows, maps, terms)) -> None:
        threads = _PACKED_THREADS if maps.is_packed else _THREADS
        if filling:
            filling.launch()
        device.launch(program, "grouped_gemm", params, ctas, threads, SHARED_BYTES)

    return launch


def bf16_gemm(
    x: Quantized,
    weights: Down,
    counts: Tensor | Runs | None,
    out: Tensor,
    max_sms: int | None,
    row_weights: Tensor | None = None,
    row_to_token: Tensor | None = None,
    source: WeightSource | None = None,
) -> None:
    """Without counts it is a dense GEMM."""
    dense = out if out.stride(-1) == 1 else contiguous(out)
    program = programs.bf16_gemm(weights.weight.format, weights.bias is not None, row_to_token is not None)
    _prepare(program, x, weights, counts, dense, None, row_weights, max_sms, row_to_token, source=source)()
    if dense is not out:
        out.copy_(dense)


def grouped_gemm(
    x: Quantized,
    weights: Quantized,
    counts: Tensor | Runs,
    out: Tensor,
    batch_invariant: bool = False,
    max_sms: int | None = None,
    row_to_token: Tensor | None = None,
    source: WeightSource | None = None,
) -> None:
    bf16_gemm(x, Down(Fp8Weight(*weights)), counts, out, max_sms, None, row_to_token, source)


def first_gemm(
    x: Quantized,
    weights: GateUp,
    counts: Tensor,
    row_weights: Tensor | None,
    out: Quantized,
    batch_invariant: bool = False,
    row_to_token: Tensor | None = None,
    saved: Quantized | None = None,
    source: WeightSource | None = None,
) -> None:
    program = programs.first_gemm(weights.kind, row_to_token is not None, saved is not None)
    _prepare(program, x, weights, counts, *out, row_weights, None, row_to_token, saved or (None, None), source=source)()


def second_gemm(
    x: Quantized,
    weights: Down,
    counts: Tensor,
    row_weights: Tensor | None,
    out: Tensor,
    batch_invariant: bool = False,
) -> None:
    bf16_gemm(x, weights, counts, out, None, row_weights)


def _staged(permuted: PermutedRows, weights: tuple[GateUp, Down], mean: float) -> tuple[Tensor, Staging] | None:
    room, (experts, hidden, intermediate) = permuted.room, weights[1].weight.shape
    if room is None or weights[0].activation.halves == 1:
        return None
    tokens, sms = permuted.rows[0].shape[0], loaded(room.get_device()).sm_count
    if not (copies := tiles.plan_copies(mean, room.shape[0], tokens, experts, hidden, intermediate, sms)):
        return None
    arrived = permuted.progress[1 + experts :]  # the relay has the words before these
    return room, Staging(rows=room, arrived=arrived, pitch=room.stride(0), **copies._asdict())


def relayed_gemms(
    permuted: PermutedRows, weights: tuple[GateUp, Down], activations: Quantized, out: Tensor, mean: float
) -> None:
    """Both GEMMs, joined as in relay.cuh. They need `tiles.relays`, and `permuted.progress` cleared."""
    (gate_up, down), (x, counts, row_weights), row_to_token = weights, permuted[:3], permuted.row_to_token
    column_tiles = tiles.column_tiles(down.weight.shape[2], gate_up.activation.halves)
    relay, staged = Relay(progress=permuted.progress, column_tiles=column_tiles), _staged(permuted, weights, mean)
    program = programs.first_gemm(gate_up.kind, row_to_token is not None, False)
    first = _prepare(
        program, x, gate_up, counts, *activations, row_weights, row_to_token=row_to_token, relay=relay, staged=staged
    )
    program = programs.bf16_gemm(down.weight.format, False)
    second = _prepare(program, activations, down, counts, out, row_weights=row_weights, relay=relay)
    first()
    second()  # it waits for no other kernel, so none may come between
