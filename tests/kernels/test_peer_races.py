"""`peer`'s protocol with all ranks running at once. Processes only take turns on a GPU, so they cannot show a race.

On a GPU each rank replays a graph on a stream of its own, and a kernel of the exchange fills a small part of the card.
On the CPU each rank is a thread.
"""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from moe_kernels import dequantize, quantize
from moe_kernels.backend import group_kernels_for
from moe_kernels.peer_layout import COMBINE, DISPATCH, BufferSizes, Flag, PhaseEnd
from moe_runtime.bench.packing_trial import Rehearsal

RANKS, TOKENS, SLOTS, EXPERTS = 4, 64, 4, 2  # the last three for each rank
INPUTS = 5  # that take turns, so that what an earlier exchange has left behind is wrong
CYCLES = 40_000  # the longest pause on a GPU, about as long as a phase


def draw(hidden, turn, device):
    count = random.Random(turn).choice([0, 1, TOKENS // 2, TOKENS, TOKENS])
    x = torch.randn(count, hidden, device=device).bfloat16() * 4 ** (turn % INPUTS)
    addresses = torch.randint(-1, RANKS * EXPERTS, (count, SLOTS), dtype=torch.int32, device=device)
    return x, addresses, torch.rand(count, SLOTS, device=device) + 0.5


class Rank:
    """Each of its experts multiplies a token by the slot's weight, and by its own address plus one."""

    def __init__(self, buffers, batches, signals_early):
        self.buffers, self.batches, self.signals_early = buffers, batches, signals_early
        self.device, self.rng = buffers.state.device, random.Random(buffers.rank)
        self.kernels = group_kernels_for(self.device)
        self.wanted = [dequantize(quantize(x)) * (w * (a + 1)).sum(1, keepdim=True) for x, a, w in batches]
        self.words = torch.zeros(2, dtype=torch.int64, pin_memory=self.device.type == "cuda")
        self.wrong_tokens = torch.zeros((), dtype=torch.int64, device=self.device)

    def pause(self):
        share = self.rng.choice([0, 0, self.rng.random()])
        if self.device.type == "cpu":
            time.sleep(share * 0.005)
        elif share:
            torch.cuda._sleep(int(share * CYCLES))

    def compute(self, places, ids, weights):
        values, scales = self.buffers.tokens
        tokens = (values.float().unflatten(1, (-1, 128)) * scales[:, :, None]).flatten(1)[places]
        factors = weights * (ids + self.buffers.rank * EXPERTS + 1)
        rows = torch.arange(ids.numel(), dtype=torch.int32, device=self.device).view(ids.shape)
        return (tokens[:, None] * factors[:, :, None]).flatten(0, 1).bfloat16(), rows.masked_fill(ids < 0, -1)

    def exchange(self, turn):
        kernels, buffers, most = self.kernels, self.buffers, RANKS * TOKENS
        (x, addresses, weights), wanted = self.batches[turn % INPUTS], self.wanted[turn % INPUTS]
        reply_rows, out = addresses.new_empty(len(x), buffers.sizes.replies_a_token), torch.empty_like(x)
        arrivals = addresses.new_empty(most), addresses.new_empty(most, SLOTS), weights.new_empty(most, SLOTS)
        end = PhaseEnd(DISPATCH, Flag.FIXED, len(x), reply_rows, most, most * SLOTS, 10.0, *self.words.split(1))
        self.pause()
        kernels.send_rows(buffers, x, addresses, weights, EXPERTS, reply_rows)
        kernels.barrier(buffers, end, arrivals=arrivals if turn % 3 else None)
        self.pause()
        if not turn % 3:
            kernels.list_arrivals(buffers, *arrivals)
        y, slot_to_row = self.compute(*arrivals)
        end, overlaps = end._replace(phase=COMBINE, flags=Flag(0)), turn % 2 == 0
        if self.signals_early:
            kernels.barrier(buffers, end, waits=False)
        self.pause()
        kernels.reply_rows(buffers, y, arrivals[0], slot_to_row, None)
        if overlaps and not self.signals_early:
            kernels.barrier(buffers, end, waits=False)
        kernels.barrier(buffers, end, signals=not (overlaps or self.signals_early))
        self.pause()
        kernels.combine_rows(buffers.replies, reply_rows, out)
        self.wrong_tokens += (~((out - wanted).abs() <= 0.02 * wanted.abs()).all(1)).sum()

    def run(self, exchanges):
        for turn in range(exchanges):
            self.exchange(turn)


def replay_together(ranks, exchanges, each=50):
    graphs = [(torch.cuda.CUDAGraph(), torch.cuda.Stream()) for _ in ranks]
    for rank, (graph, _) in zip(ranks, graphs, strict=True):
        with torch.cuda.graph(graph):
            rank.run(each)
    torch.cuda.synchronize()
    for graph, stream in graphs * (exchanges // each):
        with torch.cuda.stream(stream):
            graph.replay()
    torch.cuda.synchronize()


def wrong_tokens(device, exchanges, by_slot, signals_early=False):
    sizes = BufferSizes(RANKS, TOKENS, 2048 if device.type == "cuda" else 128, SLOTS, by_slot)
    batches = [[draw(sizes.hidden, INPUTS * rank + turn, device) for turn in range(INPUTS)] for rank in range(RANKS)]
    all_buffers = Rehearsal(sizes, EXPERTS, [own[-1] for own in batches]).all_buffers
    ranks = [Rank(buffers, own, signals_early) for buffers, own in zip(all_buffers, batches, strict=True)]
    if device.type == "cuda":
        replay_together(ranks, exchanges)
    else:
        with ThreadPoolExecutor(RANKS) as pool:
            list(pool.map(lambda rank: rank.run(exchanges), ranks))
    assert not any(rank.words.any() for rank in ranks), "a barrier has timed out, or reported an error"
    assert [int(buffers.state[0]) for buffers in all_buffers] == [exchanges + 1] * RANKS  # one was the rehearsal
    return sum(int(rank.wrong_tokens) for rank in ranks)


@pytest.mark.parametrize("by_slot", [False, True])
def test_no_token_is_wrong_when_ranks_race_on_streams_or_threads(device, by_slot):
    assert wrong_tokens(device, 10_000 if device.type == "cuda" else 50, by_slot) == 0


def test_a_signal_ahead_of_its_replies_shows_on_streams_or_threads(device):
    assert wrong_tokens(device, 500 if device.type == "cuda" else 25, by_slot=False, signals_early=True) > 0
