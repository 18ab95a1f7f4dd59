"""The kernels of an exchange in one process, where a debugger or memcheck sees every rank."""

import itertools
import random

import pytest
import torch

from helpers import CUDA, error, same_bits, strided
from moe_kernels import quantize, reference
from moe_kernels.backend import group_kernels_for
from moe_kernels.formats import PROGRESS_WORDS
from moe_kernels.peer_layout import COMBINE, DISPATCH, BufferSizes, Flag, PhaseEnd
from moe_runtime.bench.packing_trial import Rehearsal


def problem(seed):
    rng, each = random.Random(seed), 1 + seed % 5
    capacity, hidden = rng.choice([1, 31, 300, 700]), rng.choice([1, 100, 1024, 1100, 2200])
    sizes = BufferSizes(rng.choice([1, 2, 3, 8, 32]), capacity, hidden, rng.choice([1, 3, 8, 40]), bool(seed % 2))
    counts = [rng.choice([0, capacity, rng.randint(0, capacity)]) * (rank < 3) for rank in range(sizes.ranks)]
    rng.shuffle(counts)
    dtype, slots = rng.choice([torch.bfloat16, torch.float16, torch.float32]), sizes.slots
    batches = [
        (
            torch.randn(n, hidden).to(dtype),
            torch.randint(-1, sizes.ranks * each, (n, slots)).int(),
            torch.rand(n, slots),
        )
        for n in counts
    ]
    return sizes, each, batches


@pytest.mark.parametrize("seed", range(6))
def test_tokens_come_back_with_their_weights(seed):
    sizes, each, batches = problem(seed)
    for out, (x, addresses, weights) in zip(Rehearsal(sizes, each, batches).outs, batches, strict=True):
        assert error(out, x * (weights * (addresses >= 0)).sum(1, keepdim=True)) < 0.04


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(40))
def test_the_kernels_give_the_references_bits(seed):
    sizes, each, batches = problem(seed)
    on_gpu = [
        [(strided if seed % 3 == 0 else torch.clone)(x.to(CUDA)), *(t.to(CUDA) for t in rest)] for x, *rest in batches
    ]
    got, want = Rehearsal(sizes, each, on_gpu), Rehearsal(sizes, each, batches)
    assert [name for name in want.steps if not same_bits(got.steps[name].out, want.steps[name].out)] == []
    assert all(map(same_bits, got.outs, want.outs))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens, groups", [(2049, 1), (5000, 7), (40000, 32), (3001, 300), (2560, 1024), (2100, 1025)])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_many_ids_are_sorted_as_few_are(tokens, groups, dtype):
    ids = torch.randint(-groups, groups, (tokens, 8), dtype=dtype).clamp(min=-1)
    ids[tokens // 2, 3] = groups

    def results(kernels, device):
        sizes = (tokens, 8), (groups,), (PROGRESS_WORDS,)
        slot_to_row, counts, progress = (torch.full(size, 9, dtype=torch.int32, device=device) for size in sizes)
        fault, load = torch.zeros(1, dtype=torch.int64, device=device), torch.arange(groups, device=device)
        kernels.sort_many_by_expert(counts.new_empty, ids.to(device), slot_to_row, counts, 0, fault, load, progress)
        return slot_to_row, counts, progress, fault, load

    assert all(map(same_bits, results(group_kernels_for(CUDA), CUDA), results(reference, "cpu")))


@pytest.mark.gpu
def test_ranks_on_streams_of_their_own_run_at_the_same_time():
    """Processes only take turns on a GPU. Here a store that was signalled too early would be seen missing."""
    (ranks, tokens, hidden, slots, _) = sizes = BufferSizes(4, 600, 2048, 4, False)
    kernels, turns, capacity = group_kernels_for(CUDA), 60, ranks * tokens
    xs = torch.randn(3, ranks, tokens, hidden, device=CUDA).bfloat16()
    addresses = torch.randint(-1, ranks, (3, ranks, tokens, slots), dtype=torch.int32, device=CUDA)
    weights, words = torch.ones(tokens, slots, device=CUDA), torch.zeros(2, dtype=torch.int64).pin_memory()
    all_buffers = Rehearsal(sizes, 1, [(xs[0, r], addresses[0, r], weights) for r in range(ranks)]).all_buffers
    outs = torch.zeros(turns, ranks, tokens, hidden, dtype=torch.bfloat16, device=CUDA)
    streams, new = [torch.cuda.Stream() for _ in all_buffers], addresses.new_empty
    tables = [
        (new(tokens, ranks), new(capacity), new(capacity, slots), new(capacity, slots).float()) for _ in all_buffers
    ]
    rows = [(xs.new_empty(capacity, hidden), new(capacity, slots)) for _ in all_buffers]

    def run_experts(buffers, y, places, ids, slot_to_row):
        """A slot's output is its token's FP8 values, without their scales."""
        y.copy_(buffers.tokens[0])
        torch.add(places[:, None], ids.mul_(capacity), out=slot_to_row).clamp_(min=-1)

    run_experts(
        all_buffers[0], rows[0][0], *tables[0][1:3], rows[0][1]
    )  # loading these kernels later would wait for all
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    for turn, (rank, buffers) in itertools.product(range(turns), enumerate(all_buffers)):
        (reply_rows, places, ids, arrived_weights), (y, slot_to_row) = tables[rank], rows[rank]
        phase_end = PhaseEnd(DISPATCH, Flag.FIXED, tokens, reply_rows, capacity, capacity * slots, 5.0, *words.split(1))
        with torch.cuda.stream(streams[rank]):
            torch.cuda._sleep(30_000_000 * (turn % 15 == rank))  # the host gets ahead, and the ranks then race
            kernels.send_rows(buffers, xs[turn % 3, rank], addresses[turn % 3, rank], weights, 1, reply_rows)
            kernels.barrier(buffers, phase_end)
            kernels.list_arrivals(buffers, places, ids, arrived_weights)
            run_experts(buffers, y, places, ids, slot_to_row)
            kernels.reply_rows(buffers, y, places, slot_to_row, None)
            kernels.barrier(buffers, phase_end._replace(phase=COMBINE))
            kernels.combine_rows(buffers.replies, reply_rows, outs[turn, rank])
    torch.cuda.synchronize()
    values = quantize(xs.flatten(0, 2))[0].float().view(xs.shape)
    assert not words.any() and (outs.unflatten(0, (-1, 3)) == (values * (addresses >= 0).sum(3, True)).bfloat16()).all()
