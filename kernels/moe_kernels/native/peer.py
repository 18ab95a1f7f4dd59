"""Launches cuda/comm/peer.cu."""

import weakref

from torch import Tensor

from moe_kernels.jit.launch import loaded
from moe_kernels.jit.params import comm
from moe_kernels.native.arrivals import PIECE_COLUMNS
from moe_kernels.peer_layout import MOST_RANKS, BufferLayout, PhaseEnd

_THREADS, _WARPS = 256, 8
_REPLY_CTAS = 4  # on each SM
_MOST_LISTED, _MOST_LISTED_SLOTS = 1024, 8192  # by the barrier itself

_packed: weakref.WeakKeyDictionary[BufferLayout, comm.BufferLayout] = weakref.WeakKeyDictionary()


def _pack(buffers: BufferLayout) -> comm.BufferLayout:
    if (packed := _packed.get(buffers)) is None:
        sizes = buffers.sizes
        packed = _packed[buffers] = comm.BufferLayout(
            memory=[*buffers.memory, *[None] * (MOST_RANKS - len(buffers.memory))],
            state=buffers.state,
            missing=buffers.missing,
            rank=buffers.rank,
            ranks=sizes.ranks,
            capacity=sizes.capacity,
            columns=sizes.hidden,
            slots=sizes.slots,
            by_slot=sizes.by_slot,
            **buffers.offsets,
        )
    return packed


def _launch(kernel: str, buffers: BufferLayout, params: bytes, ctas: int, threads: int = _THREADS) -> None:
    loaded(buffers.state.get_device()).launch("peer", kernel, params, ctas, threads)


def send_rows(
    buffers: BufferLayout, x: Tensor, addresses: Tensor, weights: Tensor, experts_per_rank: int, reply_rows: Tensor
) -> None:
    tokens, pieces = len(x), -(-x.shape[1] // PIECE_COLUMNS)
    listing_ctas = max(-(-tokens // _THREADS), 1)
    params = comm.SendParams(
        buffers=_pack(buffers),
        x=x,
        addresses=addresses,
        weights=weights,
        reply_rows=reply_rows,
        tokens=tokens,
        experts_per_rank=experts_per_rank,
        listing_ctas=listing_ctas,
        pieces=pieces,
        x_type=x.dtype,
    )
    _launch("send_rows", buffers, params, listing_ctas + -(-tokens * pieces // _WARPS))


def barrier(
    buffers: BufferLayout,
    phase_end: PhaseEnd,
    signals: bool = True,
    waits: bool = True,
    arrivals: tuple[Tensor, Tensor, Tensor] | None = None,
) -> None:
    lists = arrivals and 0 < len(arrivals[0]) <= _MOST_LISTED and arrivals[1].numel() <= _MOST_LISTED_SLOTS
    places, ids, weights = arrivals if arrivals and lists else (None, None, None)
    params = comm.BarrierParams(
        buffers=_pack(buffers),
        arrivals=comm.Arrivals(places=places, ids=ids, weights=weights),
        timeout_ns=min(int(phase_end.timeout * 1e9), 1 << 62),
        missing_on_host=phase_end.missing,
        report=phase_end.report,
        mismatch=phase_end.mismatch,
        sequence=phase_end.sequence,
        tag=phase_end.tag,
        reply_rows=phase_end.reply_rows,
        phase=phase_end.phase,
        signals=signals,
        waits=waits,
        flags=phase_end.flags,
        tokens=phase_end.tokens,
        most_tokens=phase_end.most_tokens,
        most_rows=phase_end.most_rows,
    )
    _launch("peer_barrier", buffers, params, 1, _MOST_LISTED if lists else 32)
    if arrivals and not lists:
        list_arrivals(buffers, *arrivals)


def list_arrivals(buffers: BufferLayout, places: Tensor, ids: Tensor, weights: Tensor) -> None:
    ctas_a_rank = -(-buffers.sizes.capacity // _THREADS)
    params = comm.ListParams(
        buffers=_pack(buffers),
        out=comm.Arrivals(places=places, ids=ids, weights=weights),
        most_tokens=len(places),
        ctas_a_rank=ctas_a_rank,
    )
    _launch("list_arrivals", buffers, params, ctas_a_rank * buffers.sizes.ranks)


def reply_rows(
    buffers: BufferLayout, y: Tensor, places: Tensor, slot_to_row: Tensor, slot_values: Tensor | None
) -> None:
    sizes, most_ctas = buffers.sizes, _REPLY_CTAS * loaded(y.get_device()).sm_count
    runs = -(-sizes.hidden // 8)
    few = len(places) * runs <= most_ctas * _THREADS and not sizes.by_slot and slot_values is None
    pieces = runs if few else -(-sizes.hidden // PIECE_COLUMNS)
    params = comm.ReplyParams(
        buffers=_pack(buffers),
        y=y,
        places=places,
        slot_to_row=slot_to_row,
        slot_values=slot_values,
        most_tokens=len(places),
        pieces=pieces,
    )
    if ctas := min(-(-len(places) * pieces // (_THREADS if few else _WARPS)), most_ctas):
        _launch("reply_sums" if few else "reply_rows", buffers, params, ctas)
