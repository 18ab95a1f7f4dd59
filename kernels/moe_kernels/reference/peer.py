"""An exchange through a `BufferLayout`, for processes that share host memory. Each rank calls, in this order:

`send_rows`, `barrier`, `list_arrivals`, `reply_rows`, `barrier`, and `combine_rows` on the buffer's replies.
"""

import time

import torch
from torch import Tensor
from torch.nn.functional import pad

from moe_kernels.peer_layout import DISPATCH, MOST_RANKS, SEQUENCE_BITS, TOTALS, BufferLayout, Flag, PhaseEnd
from moe_kernels.reference.quantization import encode
from moe_kernels.reference.rows import combine_rows

_BITS = torch.tensor([1 << bit for bit in range(8)], dtype=torch.uint8, device="cpu")


def _tables(buffers: BufferLayout) -> Tensor:
    """[4, ranks]: each rank's first arrival here, its number of tokens, and the tokens and the rows sent to it."""
    return buffers.state[TOTALS:].view(4, MOST_RANKS)[:, : buffers.sizes.ranks]


@torch.no_grad()
def send_rows(
    buffers: BufferLayout, x: Tensor, addresses: Tensor, weights: Tensor, experts_per_rank: int, reply_rows: Tensor
) -> None:
    """Quantises x, and stores each token on the ranks of its slots. `reply_rows` gets where its replies will be."""
    sizes, (values, scales) = buffers.sizes, encode(x)
    owners = addresses.div(experts_per_rank, rounding_mode="floor")
    goes = (owners[:, :, None] == torch.arange(sizes.ranks)).any(1)
    numbers = torch.arange(reply_rows.numel()).view(reply_rows.shape)
    reply_rows.copy_(numbers.where(owners >= 0 if sizes.by_slot else goes, -1))
    buffers.state[0] += 1
    for rank in range(0 if buffers.missing else sizes.ranks):
        tokens, here = goes[:, rank].nonzero()[:, 0], owners == rank
        places = buffers.rank * sizes.capacity + tokens
        mask = (pad(goes[:, rank], (0, -len(x) % 32)).view(-1, 8) * _BITS).sum(1)
        buffers.field(rank, "masks")[buffers.rank, : len(mask)] = mask
        buffers.field(rank, "values")[places, : sizes.hidden] = values.view(torch.uint8)[tokens]
        buffers.field(rank, "scales")[places] = scales[tokens]
        buffers.field(rank, "indices")[places] = (addresses % experts_per_rank).where(here, -1)[tokens].short()
        buffers.field(rank, "weights")[places] = weights[tokens]
        _tables(buffers)[2:, rank] = torch.tensor([len(tokens), int(here.sum())])


def _tag(phase_end: PhaseEnd) -> int:
    return phase_end.tag + (0 if phase_end.sequence is None else int(phase_end.sequence) & (1 << SEQUENCE_BITS) - 1)


def _signal(buffers: BufferLayout, phase_end: PhaseEnd) -> None:
    epoch, _, rows, flags, _ = buffers.state[:TOTALS].tolist()
    tag = _tag(phase_end) if phase_end.phase == DISPATCH else 0
    for rank, sent in enumerate(_tables(buffers)[2:].T.tolist()):
        headers, epochs = buffers.headers_of(rank)
        reply = [0, 0, rows, phase_end.flags | flags & (Flag.OVER_CAPACITY | Flag.CLASH)]
        header = [phase_end.tokens, *sent, phase_end.flags] if phase_end.phase == DISPATCH else reply
        headers[phase_end.phase, buffers.rank, :4] = torch.tensor(header)
        headers.view(torch.int64)[phase_end.phase, buffers.rank, 2] = tag
        epochs[phase_end.phase, buffers.rank] = epoch
    _tables(buffers)[2:] = 0


def _await(buffers: BufferLayout, phase_end: PhaseEnd) -> None:
    epochs = buffers.headers_of(buffers.rank)[1][phase_end.phase, : buffers.sizes.ranks]
    deadline = time.monotonic() + phase_end.timeout
    while True:
        late = time.monotonic() > deadline or bool(phase_end.missing)
        missing = sum(1 << rank for rank in (epochs != buffers.state[0]).nonzero()[:, 0].tolist())
        if not missing:
            return
        if late:
            buffers.missing.fill_(1)
            phase_end.missing.fill_(missing)
            return
        time.sleep(2e-4)


def _compare_tags(buffers: BufferLayout, phase_end: PhaseEnd, headers: Tensor) -> None:
    tags, own = headers.view(torch.int64)[:, 2].tolist(), _tag(phase_end)
    if others := sum(1 << rank for rank, tag in enumerate(tags) if tag != own):
        if phase_end.mismatch is not None:
            phase_end.mismatch.copy_(torch.tensor([tag or -1 for tag in tags]))
        buffers.missing.fill_(1)
        phase_end.missing.fill_(others)


def _report(phase_end: PhaseEnd, headers: list[list[int]], wanted: Flag) -> bool:
    for rank, (_, _, rows, flags) in enumerate(headers):
        if flags & wanted:
            phase_end.report.fill_((flags & wanted) << 40 | rank << 32 | rows)
            return True
    return False


def _count_arrivals(buffers: BufferLayout, phase_end: PhaseEnd, headers: Tensor) -> None:
    (tokens, rows), flags, refusing = headers[:, 1:3].sum(0).tolist(), Flag(0), 0
    for rank, theirs in enumerate(headers[:, 3].tolist()):
        flags, refusing = flags | theirs, refusing | bool(theirs & Flag.REFUSED) << rank
    if Flag.FIXED in flags and flags & (Flag.MORE | Flag.OVERSIZE):
        flags |= Flag.CLASH
    if tokens > phase_end.most_tokens or rows > phase_end.most_rows:
        flags |= Flag.OVER_CAPACITY
    takes = not flags & (Flag.CLASH | Flag.OVER_CAPACITY)
    _tables(buffers)[1] = headers[:, 0] * takes
    buffers.state[1:TOTALS] = torch.tensor([tokens * takes, rows, flags, refusing])
    if Flag.FIXED in phase_end.flags and Flag.REFUSED not in phase_end.flags:
        _report(phase_end, headers.tolist(), Flag.REFUSED)


def barrier(
    buffers: BufferLayout,
    phase_end: PhaseEnd,
    signals: bool = True,
    waits: bool = True,
    arrivals: tuple[Tensor, Tensor, Tensor] | None = None,
) -> None:
    """Tells every rank that this one's stores of a phase are done, and waits to hear the same from all.

    After dispatch the state holds the totals. If they exceed the capacity, no token is taken. After combine,
    `reply_rows` leads to NaN if any rank's replies are missing. A rank with another tag counts as missing.
    With `arrivals`, which have room for `phase_end.most_tokens`, `list_arrivals` follows.
    """
    if signals and not buffers.missing:
        _signal(buffers, phase_end)
    if not waits:
        return
    if not buffers.missing:
        _await(buffers, phase_end)
    headers = buffers.headers_of(buffers.rank)[0][phase_end.phase, : buffers.sizes.ranks]
    if phase_end.phase == DISPATCH and not buffers.missing:
        _compare_tags(buffers, phase_end, headers)
    headers = headers[:, :4] * (not buffers.missing)
    if phase_end.phase == DISPATCH:
        _count_arrivals(buffers, phase_end, headers)
        if arrivals:
            list_arrivals(buffers, *arrivals)
    elif Flag.ABANDONED not in phase_end.flags and (
        _report(phase_end, headers.tolist(), Flag.OVER_CAPACITY | Flag.CLASH | Flag.ABANDONED) or buffers.missing
    ):
        buffers.replies[-1] = torch.nan
        phase_end.reply_rows[:, 0] = len(buffers.replies) - 1


def list_arrivals(buffers: BufferLayout, places: Tensor, ids: Tensor, weights: Tensor) -> None:
    """Fills the arrivals' places, local ids and weights, by rank and token. Further places and ids get -1."""
    capacity = buffers.sizes.capacity
    bits = (buffers.field(buffers.rank, "masks")[:, :, None] & _BITS).flatten(1)[:, :capacity]
    found = ((bits > 0) & (torch.arange(capacity) < _tables(buffers)[1, :, None])).flatten().nonzero()[:, 0]
    places.fill_(-1)[: len(found)] = found
    ids.fill_(-1)[: len(found)] = buffers.field(buffers.rank, "indices")[found]
    weights[: len(found)] = buffers.field(buffers.rank, "weights")[found]


@torch.no_grad()
def reply_rows(
    buffers: BufferLayout, y: Tensor, places: Tensor, slot_to_row: Tensor, slot_values: Tensor | None
) -> None:
    """Stores each arrival's sum, or each of its rows, on its own rank; and the FP32 values of slots with a row."""
    sizes = buffers.sizes
    for rank in range(sizes.ranks):
        theirs = places.div(sizes.capacity, rounding_mode="floor") == rank
        tokens, rows = places[theirs].long() % sizes.capacity, slot_to_row[theirs]
        owners, slots = (rows >= 0).nonzero(as_tuple=True)
        if slot_values is not None:
            buffers.field(rank, "slot_values")[tokens[owners], slots] = slot_values[theirs][owners, slots]
        targets = tokens[owners] * sizes.slots + slots if sizes.by_slot else tokens * sizes.ranks + buffers.rank
        sums = y.new_empty((len(targets), sizes.hidden))
        combine_rows(y, rows[owners, slots][:, None] if sizes.by_slot else rows, sums)
        buffers.field(rank, "replies")[targets, : sizes.hidden] = sums
