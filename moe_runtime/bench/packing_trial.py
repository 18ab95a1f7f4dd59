"""The kernels that pack and unpack messages, beside a plain copy of as many bytes. One device plays every rank."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from moe_dispatch.collective.message import Messages, message_bytes
from moe_kernels import dequantize
from moe_kernels.backend import group_kernels_for
from moe_kernels.formats import PROGRESS_WORDS
from moe_kernels.peer_layout import (
    COMBINE,
    DISPATCH,
    HEADER_BYTES,
    STATE_WORDS,
    BufferLayout,
    BufferSizes,
    Flag,
    PhaseEnd,
)
from moe_kernels.records import PermutedRows
from moe_runtime.bench.model_inputs import TOP_K, mild_routing
from moe_runtime.bench.trial import OURS, Trial, relative_error
from moe_scheduling.workspace import Arena

STEPS = "send", "pack", "unpack", "sort and unpack", "reply", "pack replies", "sum"
RANKS = 8


class Step(NamedTuple):
    run: Callable[[], object]
    out: Tensor
    nbytes: int  # read once and written once


class Rehearsal:
    """One exchange among ranks that one device simulates. Their experts multiply each row by its weight.

    `steps` holds rank 0's kernels, which can be run again, and `outs` each rank's result.
    """

    def __init__(self, sizes: BufferSizes, experts_per_rank: int, batches: list[tuple[Tensor, Tensor, Tensor]]) -> None:
        """A batch is x, int32 addresses and FP32 weights."""
        device, start = batches[0][0].device, HEADER_BYTES + sizes.nbytes(DISPATCH)
        self._kernels, self._arena, self._experts = group_kernels_for(device), Arena(0, device), experts_per_rank
        zeros = functools.partial(torch.zeros, device=device)
        memory = [zeros(start + sizes.nbytes(COMBINE), dtype=torch.uint8) for _ in batches]
        self._words = torch.zeros(2, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda").split(1)
        self.all_buffers = [
            BufferLayout(sizes, rank, memory, start, *zeros(STATE_WORDS + 1, dtype=torch.int32).split(STATE_WORDS))
            for rank in range(sizes.ranks)
        ]
        self.steps: dict[str, Step] = {}
        ranks = list(zip(self.all_buffers, batches, strict=True))[::-1]  # rank 0 comes last, so its steps remain
        phase_ends = [self._send(buffers, *batch) for buffers, batch in ranks]
        for (buffers, _), phase_end in zip(ranks, phase_ends, strict=True):
            self._kernels.barrier(buffers, phase_end, signals=False)
            self._reply(buffers)
            self._kernels.barrier(buffers, phase_end._replace(phase=COMBINE), waits=False)
        outs = [self._sum(buffers, batch[0], end) for (buffers, batch), end in zip(ranks, phase_ends, strict=True)]
        self.outs = outs[::-1]

    def _step(self, name: str, run: Callable[[], object], out: Tensor, nbytes: int) -> None:
        run()
        self.steps[name] = Step(run, out, nbytes)

    def _send(self, buffers: BufferLayout, x: Tensor, addresses: Tensor, weights: Tensor) -> PhaseEnd:
        kernels, arena, sizes = self._kernels, self._arena, buffers.sizes
        reply_rows, ranks = arena.dense((len(x), sizes.replies_a_token)), torch.arange(sizes.ranks, device=x.device)
        goes = (addresses.div(self._experts, rounding_mode="floor")[:, :, None] == ranks).any(1)
        message_rows, form = arena.dense(goes.shape), (sizes.hidden, sizes.slots, torch.int16)
        kernels.sort_by_expert(ranks.where(goes, -1), message_rows, arena.dense(ranks.shape))
        outbox = Messages(arena.rows((int(goes.sum()), message_bytes(*form)), torch.uint8), *form)
        routing, nbytes = (outbox.addresses, outbox.weights), x.nbytes + outbox.buffer.nbytes
        pack = functools.partial(kernels.pack_messages, x, (addresses, weights), message_rows, outbox.rows, routing)
        self._step("pack", pack, outbox.rows[0], nbytes)
        send = functools.partial(kernels.send_rows, buffers, x, addresses, weights, self._experts, reply_rows)
        self._step("send", send, buffers.tokens[0][: len(x)], nbytes)
        phase_end = PhaseEnd(DISPATCH, Flag(0), len(x), reply_rows, 1 << 30, 1 << 30, 10.0, *self._words)
        kernels.barrier(buffers, phase_end, waits=False)
        return phase_end

    def _reply(self, buffers: BufferLayout) -> None:
        kernels, arena, hidden = self._kernels, self._arena, buffers.sizes.hidden
        tokens, rows = buffers.state[1:3].tolist()
        places, shape = arena.dense((tokens,)), (tokens, buffers.sizes.slots)
        ids, slot_to_row, weights = arena.dense(shape), arena.dense(shape), arena.dense(shape, torch.float32)
        counts, row_weights = arena.dense((self._experts,)), arena.dense((rows,), torch.float32)
        permuted = PermutedRows(arena.quantized((rows, hidden)), counts, row_weights, arena.dense((PROGRESS_WORDS,)))
        unpack = functools.partial(
            kernels.place_rows, buffers.tokens, places, permuted.rows, (slot_to_row, weights, permuted)
        )

        def sort_and_unpack() -> None:
            kernels.list_arrivals(buffers, places, ids, weights)
            kernels.sort_many_by_expert(arena.dense, ids, slot_to_row, counts)
            unpack()

        for name, run in (("sort and unpack", sort_and_unpack), ("unpack", unpack)):
            self._step(name, run, permuted.rows[0], (tokens + rows) * (hidden + buffers.tokens[1][0].nbytes))
        y, sums = (arena.rows((count, hidden), torch.bfloat16) for count in (rows, tokens))
        y.copy_(dequantize(permuted.rows) * row_weights[:, None])
        self._step("pack replies", lambda: kernels.sum_rows(y, slot_to_row, sums), sums, y.nbytes + sums.nbytes)
        own = buffers.replies[:-1][:: buffers.sizes.replies_a_token]
        self._step(
            "reply", lambda: kernels.reply_rows(buffers, y, places, slot_to_row, None), own, y.nbytes + sums.nbytes
        )

    def _sum(self, buffers: BufferLayout, x: Tensor, phase_end: PhaseEnd) -> Tensor:
        out, rows = x.new_empty(x.shape), phase_end.reply_rows
        self._kernels.barrier(buffers, phase_end._replace(phase=COMBINE), signals=False)
        nbytes = out.nbytes + int((rows >= 0).sum()) * buffers.replies[0].nbytes
        self._step("sum", lambda: self._kernels.combine_rows(buffers.replies, rows, out), out, nbytes)
        return out


@functools.lru_cache(maxsize=1)
def _checked_rehearsal(experts: int, hidden: int, tokens: int, device: torch.device) -> Rehearsal:
    ids, weights = mild_routing(RANKS * tokens, experts, device)
    x = torch.randn(RANKS * tokens, hidden, dtype=torch.bfloat16, device=device)
    batches = list(zip(x.split(tokens), ids.split(tokens), weights.split(tokens), strict=True))
    rehearsal = Rehearsal(BufferSizes(RANKS, tokens, hidden, TOP_K, False), experts // RANKS, batches)
    if not (error := relative_error(torch.cat(rehearsal.outs), x.float())) < 0.04:  # a token's weights add up to 1
        raise RuntimeError(f"tokens come back off by {error:.3g} (relative L2); they may be by 0.04")
    return rehearsal


def packing(name: str, experts: int, hidden: int, tokens: int, device: torch.device, _: ModuleType | None) -> Trial:
    step = _checked_rehearsal(experts, hidden, tokens, device).steps[name]
    want, source = step.out.float(), torch.randn(step.nbytes // 8, device=device)
    target = torch.empty_like(source)
    checks: list[str] = []

    def ours() -> Tensor:
        step.run()
        return step.out

    def error(got: Tensor) -> float:
        return relative_error(got, -source if got is target else want)

    def reset() -> None:
        """Later steps read this one's output, so it is cleared only before our own check."""
        if not checks:
            step.out.zero_()
        checks.append(name)

    calls: dict[str, Callable[[], Tensor]] = {OURS: ours, "copy": lambda: torch.neg(source, out=target)}
    return Trial(calls, error, 1e-9, 0, step.nbytes, reset)
