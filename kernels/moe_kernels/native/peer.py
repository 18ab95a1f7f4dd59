"""Launches cuda/peer.cu."""

import struct
import weakref

from torch import Tensor

from moe_kernels.jit.launch import TYPES, VIEW, loaded, pointer, view
from moe_kernels.mailbox import MOST_RANKS, Mailbox, Meeting
from moe_kernels.native.arrivals import PIECE_COLUMNS

_MAILBOX = struct.Struct(f"{MOST_RANKS}Q7q2Q6i")
_SEND = struct.Struct(VIEW + "3Q5i4x")  # these four follow a Mailbox
_MEET = struct.Struct("4Q7i4x")
_LIST = struct.Struct("3Q2i")
_REPLY = struct.Struct(VIEW + "3Q2i")
_THREADS, _WARPS = 256, 8
_REPLY_CTAS = 4  # on each SM

_packed: weakref.WeakKeyDictionary[Mailbox, bytes] = weakref.WeakKeyDictionary()


def _launch(kernel: str, box: Mailbox, params: bytes, ctas: int, threads: int = _THREADS) -> None:
    if box not in _packed:
        blocks = [*map(pointer, box.memory), *[0] * (MOST_RANKS - len(box.memory))]
        words = pointer(box.state), pointer(box.missing)
        _packed[box] = _MAILBOX.pack(*blocks, *box.offsets.values(), *words, box.rank, *box.sizes)
    loaded(box.state.get_device()).launch("peer", kernel, _packed[box] + params, ctas, threads)


def send_rows(
    box: Mailbox, x: Tensor, addresses: Tensor, weights: Tensor, experts_per_rank: int, reply_rows: Tensor
) -> None:
    tokens, pieces = len(x), -(-x.shape[1] // PIECE_COLUMNS)
    listing_ctas = max(-(-tokens // _THREADS), 1)
    tables = map(pointer, (addresses, weights, reply_rows))
    params = _SEND.pack(
        *view(x, in_bytes=True), *tables, tokens, experts_per_rank, listing_ctas, pieces, TYPES[x.dtype]
    )
    _launch("send_rows", box, params, listing_ctas + -(-tokens * pieces // _WARPS))


def meet(box: Mailbox, meeting: Meeting, signals: bool = True, waits: bool = True) -> None:
    params = _MEET.pack(
        min(int(meeting.timeout * 1e9), 1 << 62),
        *map(pointer, (meeting.missing, meeting.report, meeting.reply_rows)),
        *(meeting.leg, signals, waits, meeting.flags, meeting.tokens, meeting.most_tokens, meeting.most_rows),
    )
    _launch("meet", box, params, 1, 32)


def list_arrivals(box: Mailbox, places: Tensor, ids: Tensor, weights: Tensor) -> None:
    ctas_a_rank = -(-box.sizes.capacity // _THREADS)
    params = _LIST.pack(*map(pointer, (places, ids, weights)), len(places), ctas_a_rank)
    _launch("list_arrivals", box, params, ctas_a_rank * box.sizes.ranks)


def reply_rows(box: Mailbox, y: Tensor, places: Tensor, positions: Tensor, slot_values: Tensor | None) -> None:
    pieces = -(-box.sizes.hidden // PIECE_COLUMNS)
    params = _REPLY.pack(*view(y, in_bytes=True), *map(pointer, (places, positions, slot_values)), len(places), pieces)
    if ctas := min(-(-len(places) * pieces // _WARPS), _REPLY_CTAS * loaded(y.get_device()).sm_count):
        _launch("reply_rows", box, params, ctas)
