"""An exchange through a `Mailbox`, for processes that share host memory. Each rank calls, in this order:

`send_rows`, `meet`, `list_arrivals`, `reply_rows`, `meet`, and `combine_rows` on the mailbox's replies.
"""

import time

import torch
from torch import Tensor
from torch.nn.functional import pad

from moe_kernels.mailbox import MOST_RANKS, OUT, TOTALS, Flag, Mailbox, Meeting
from moe_kernels.reference.quantization import encode
from moe_kernels.reference.rows import combine_rows

_BITS = torch.tensor([1 << bit for bit in range(8)], dtype=torch.uint8, device="cpu")


def _tables(box: Mailbox) -> Tensor:
    """By rank: its first arrival, and the tokens that it brought; the tokens and the rows sent to it."""
    return box.state[TOTALS:].view(4, MOST_RANKS)[:, : box.sizes.ranks]


@torch.no_grad()
def send_rows(
    box: Mailbox, x: Tensor, addresses: Tensor, weights: Tensor, experts_per_rank: int, reply_rows: Tensor
) -> None:
    """Quantises x, and stores each token on the ranks of its slots. Fills the positions of its replies."""
    sizes, (values, scales) = box.sizes, encode(x)
    owners = addresses.div(experts_per_rank, rounding_mode="floor")
    goes = (owners[:, :, None] == torch.arange(sizes.ranks)).any(1)
    numbers = torch.arange(reply_rows.numel()).view(reply_rows.shape)
    reply_rows.copy_(numbers.where(owners >= 0 if sizes.by_slot else goes, -1))
    box.state[0] += 1
    for rank in range(0 if box.missing else sizes.ranks):
        tokens, here = goes[:, rank].nonzero()[:, 0], owners == rank
        places = box.rank * sizes.capacity + tokens
        mask = (pad(goes[:, rank], (0, -len(x) % 32)).view(-1, 8) * _BITS).sum(1)
        box.field(rank, "masks")[box.rank, : len(mask)] = mask
        box.field(rank, "values")[places, : sizes.hidden] = values.view(torch.uint8)[tokens]
        box.field(rank, "scales")[places] = scales[tokens]
        box.field(rank, "indices")[places] = (addresses % experts_per_rank).where(here, -1)[tokens].short()
        box.field(rank, "weights")[places] = weights[tokens]
        _tables(box)[2:, rank] = torch.tensor([len(tokens), int(here.sum())])


def _signal(box: Mailbox, meeting: Meeting) -> None:
    epoch, _, rows, flags, _ = box.state[:TOTALS].tolist()
    for rank, sent in enumerate(_tables(box)[2:].T.tolist()):
        notes, epochs = box.header(rank)
        reply = [0, 0, rows, meeting.flags | flags & (Flag.NO_ROOM | Flag.CLASH)]
        notes[meeting.leg, box.rank] = torch.tensor(
            [meeting.tokens, *sent, meeting.flags] if meeting.leg == OUT else reply
        )
        epochs[meeting.leg, box.rank] = epoch
    _tables(box)[2:] = 0


def _await(box: Mailbox, meeting: Meeting) -> None:
    epochs, deadline = box.header(box.rank)[1][meeting.leg, : box.sizes.ranks], time.monotonic() + meeting.timeout
    while True:
        late = time.monotonic() > deadline
        missing = sum(1 << rank for rank in (epochs != box.state[0]).nonzero()[:, 0].tolist())
        if not missing:
            return
        if late:
            box.missing.fill_(1)
            meeting.missing.fill_(missing)
            return
        time.sleep(2e-4)


def _report(meeting: Meeting, notes: list[list[int]], wanted: Flag) -> bool:
    for rank, (_, _, rows, flags) in enumerate(notes):
        if flags & wanted:
            meeting.report.fill_((flags & wanted) << 40 | rank << 32 | rows)
            return True
    return False


def _count_arrivals(box: Mailbox, meeting: Meeting, notes: Tensor) -> None:
    (tokens, rows), flags, refusing = notes[:, 1:3].sum(0).tolist(), Flag(0), 0
    for rank, theirs in enumerate(notes[:, 3].tolist()):
        flags, refusing = flags | theirs, refusing | bool(theirs & Flag.REFUSED) << rank
    if Flag.FIXED in flags and flags & (Flag.MORE | Flag.OVERSIZE):
        flags |= Flag.CLASH
    if tokens > meeting.most_tokens or rows > meeting.most_rows:
        flags |= Flag.NO_ROOM
    takes = not flags & (Flag.CLASH | Flag.NO_ROOM)
    _tables(box)[1] = notes[:, 0] * takes
    box.state[1:TOTALS] = torch.tensor([tokens * takes, rows, flags, refusing])
    if Flag.FIXED in meeting.flags and Flag.REFUSED not in meeting.flags:
        _report(meeting, notes.tolist(), Flag.REFUSED)


def meet(box: Mailbox, meeting: Meeting, signals: bool = True, waits: bool = True) -> None:
    """Tells every rank that this one's stores of a leg are done, and waits to hear the same from all.

    After the first leg the state holds the totals. If they exceed the room, no token is taken. After the second,
    `reply_rows` leads to NaN if any rank's replies are missing.
    """
    if signals and not box.missing:
        _signal(box, meeting)
    if not waits:
        return
    if not box.missing:
        _await(box, meeting)
    notes = box.header(box.rank)[0][meeting.leg, : box.sizes.ranks] * (not box.missing)
    if meeting.leg == OUT:
        _count_arrivals(box, meeting, notes)
    elif Flag.ABANDONED not in meeting.flags and (
        _report(meeting, notes.tolist(), Flag.NO_ROOM | Flag.CLASH | Flag.ABANDONED) or box.missing
    ):
        box.replies[-1] = torch.nan
        meeting.reply_rows[:, 0] = len(box.replies) - 1


def list_arrivals(box: Mailbox, places: Tensor, ids: Tensor, weights: Tensor) -> None:
    """Fills the arrivals' places, local ids and weights, by rank and token. Further places and ids get -1."""
    capacity = box.sizes.capacity
    bits = (box.field(box.rank, "masks")[:, :, None] & _BITS).flatten(1)[:, :capacity]
    found = ((bits > 0) & (torch.arange(capacity) < _tables(box)[1, :, None])).flatten().nonzero()[:, 0]
    places.fill_(-1)[: len(found)] = found
    ids.fill_(-1)[: len(found)] = box.field(box.rank, "indices")[found]
    weights[: len(found)] = box.field(box.rank, "weights")[found]


@torch.no_grad()
def reply_rows(box: Mailbox, y: Tensor, places: Tensor, positions: Tensor, slot_values: Tensor | None) -> None:
    """Stores each arrival's sum, or each of its rows, on its own rank; and the FP32 values of slots with a row."""
    sizes = box.sizes
    for rank in range(sizes.ranks):
        theirs = places.div(sizes.capacity, rounding_mode="floor") == rank
        tokens, rows = places[theirs].long() % sizes.capacity, positions[theirs]
        owners, slots = (rows >= 0).nonzero(as_tuple=True)
        if slot_values is not None:
            box.field(rank, "slot_values")[tokens[owners], slots] = slot_values[theirs][owners, slots]
        targets = tokens[owners] * sizes.slots + slots if sizes.by_slot else tokens * sizes.ranks + box.rank
        sums = y.new_empty((len(targets), sizes.hidden))
        combine_rows(y, rows[owners, slots][:, None] if sizes.by_slot else rows, sums)
        box.field(rank, "replies")[targets, : sizes.hidden] = sums
