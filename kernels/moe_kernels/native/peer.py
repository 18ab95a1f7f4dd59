"""Launches cuda/peer.cu."""

import struct
import weakref

from torch import Tensor

from moe_kernels.jit.launch import TYPES, VIEW, loaded, pointer, view
from moe_kernels.native.arrivals import PIECE_COLUMNS
from moe_kernels.peer_layout import MOST_RANKS, BufferLayout, PhaseEnd

_MAILBOX = struct.Struct(f"{MOST_RANKS}Q7q2Q6i")
_SEND = struct.Struct(VIEW + "3Q5i4x")  # these four follow a Mailbox
_MEET = struct.Struct("4Q7i4x")
_LIST = struct.Struct("3Q2i")
_REPLY = struct.Struct(VIEW + "3Q2i")
_THREADS, _WARPS = 256, 8
_REPLY_CTAS = 4  # on each SM

_packed: weakref.WeakKeyDictionary[BufferLayout, bytes] = weakref.WeakKeyDictionary()


def _launch(kernel: str, buffers: BufferLayout, params: bytes, ctas: int, threads: int = _THREADS) -> None:
    if buffers not in _packed:
        blocks = [*map(pointer, buffers.memory), *[0] * (MOST_RANKS - len(buffers.memory))]
        words = pointer(buffers.state), pointer(buffers.missing)
        _packed[buffers] = _MAILBOX.pack(*blocks, *buffers.offsets.values(), *words, buffers.rank, *buffers.sizes)
    loaded(buffers.state.get_device()).launch("peer", kernel, _packed[buffers] + params, ctas, threads)


def send_rows(
    buffers: BufferLayout, x: Tensor, addresses: Tensor, weights: Tensor, experts_per_rank: int, reply_rows: Tensor
) -> None:
    tokens, pieces = len(x), -(-x.shape[1] // PIECE_COLUMNS)
    listing_ctas = max(-(-tokens // _THREADS), 1)
    tables = map(pointer, (addresses, weights, reply_rows))
    params = _SEND.pack(
        *view(x, in_bytes=True), *tables, tokens, experts_per_rank, listing_ctas, pieces, TYPES[x.dtype]
    )
    _launch("send_rows", buffers, params, listing_ctas + -(-tokens * pieces // _WARPS))


def barrier(buffers: BufferLayout, phase_end: PhaseEnd, signals: bool = True, waits: bool = True) -> None:
    params = _MEET.pack(
        min(int(phase_end.timeout * 1e9), 1 << 62),
        *map(pointer, (phase_end.missing, phase_end.report, phase_end.reply_rows)),
        *(
            phase_end.phase,
            signals,
            waits,
            phase_end.flags,
            phase_end.tokens,
            phase_end.most_tokens,
            phase_end.most_rows,
        ),
    )
    _launch("meet", buffers, params, 1, 32)


def list_arrivals(buffers: BufferLayout, places: Tensor, ids: Tensor, weights: Tensor) -> None:
    ctas_a_rank = -(-buffers.sizes.capacity // _THREADS)
    params = _LIST.pack(*map(pointer, (places, ids, weights)), len(places), ctas_a_rank)
    _launch("list_arrivals", buffers, params, ctas_a_rank * buffers.sizes.ranks)


def reply_rows(
    buffers: BufferLayout, y: Tensor, places: Tensor, slot_to_row: Tensor, slot_values: Tensor | None
) -> None:
    pieces = -(-buffers.sizes.hidden // PIECE_COLUMNS)
    params = _REPLY.pack(
        *view(y, in_bytes=True), *map(pointer, (places, slot_to_row, slot_values)), len(places), pieces
    )
    if ctas := min(-(-len(places) * pieces // _WARPS), _REPLY_CTAS * loaded(y.get_device()).sm_count):
        _launch("reply_rows", buffers, params, ctas)
