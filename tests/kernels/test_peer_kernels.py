"""The kernels of an exchange in one process, where a debugger or memcheck sees every rank."""

import random
import threading
import time

import pytest
import torch

from helpers import CUDA, error, same_bits, strided
from moe_dispatch.missing import MissingRanks
from moe_kernels import reference
from moe_kernels.backend import group_kernels_for
from moe_kernels.formats import PROGRESS_WORDS
from moe_kernels.peer_layout import COMBINE, DISPATCH, BufferSizes, Flag, PhaseEnd, TagCheck
from moe_kernels.records import PermutedRows, Routing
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


def host_words(count, device):
    return torch.zeros(count, dtype=torch.int64, pin_memory=device.type == "cuda")


@pytest.mark.parametrize("ranks, odd", [(1, None), (3, None), (3, 0), (32, 31)])
def test_a_barrier_stops_every_rank_if_one_has_another_sequence_number(device, ranks, odd):
    kernels, tag, x = group_kernels_for(device), 5 << 60, torch.ones(2, 40, device=device)
    batch = x, torch.zeros(2, 1, dtype=torch.int32, device=device), x[:, :1].clone()
    all_buffers, ends = Rehearsal(BufferSizes(ranks, 2, 40, 1, False), 1, [batch] * ranks).all_buffers, []
    for rank, buffers in enumerate(all_buffers):
        reply_rows, sequence = batch[1].new_empty(2, ranks), batch[1].new_full((1,), (1 << 30) + 6 + (rank == odd))
        words = *host_words(2, device).split(1), tag, sequence, host_words(ranks, device)
        ends.append(PhaseEnd(DISPATCH, Flag.FIXED, 2, reply_rows, 64, 64, 5.0, *words))
        kernels.send_rows(buffers, *batch, 1, reply_rows)
        kernels.barrier(buffers, ends[-1], waits=False)
    for rank, (buffers, end) in enumerate(zip(all_buffers, ends, strict=True)):
        kernels.barrier(buffers, end, signals=False)
        assert int(buffers.state[1]) == (2 * ranks if odd is None and rank == 0 else 0)  # the tokens that it takes
        assert bool(buffers.missing) == bool(end.missing) == (odd is not None)
        assert end.mismatch.tolist() == [0 if odd is None else tag + 6 + (r == odd) for r in range(ranks)]


def test_the_host_breaks_off_a_barrier_that_waits_for_a_silent_rank(device):
    kernels, x = group_kernels_for(device), torch.ones(2, 40, device=device)
    batch = x, torch.zeros(2, 1, dtype=torch.int32, device=device), x[:, :1].clone()
    buffers, missing = Rehearsal(BufferSizes(2, 2, 40, 1, False), 1, [batch] * 2).all_buffers[0], MissingRanks(device)
    end = PhaseEnd(DISPATCH, Flag.FIXED, 2, batch[1].new_empty(2, 2), 64, 64, 20.0, missing.word, host_words(1, device))
    out, start = x.bfloat16(), time.monotonic()
    threading.Timer(0.3, missing.break_off).start()
    kernels.send_rows(buffers, *batch, 1, end.reply_rows)
    kernels.barrier(buffers, end)
    kernels.barrier(buffers, end._replace(phase=COMBINE))
    kernels.combine_rows(buffers.replies, end.reply_rows, out)
    assert out.isnan().all() and 0.3 < time.monotonic() - start < 10
    assert missing.describe([4, 5]) == ": nothing came from rank 5"


@pytest.mark.parametrize("ranks, odd, tokens", [(1, None, 9), (40, None, 9), (2, 0, 9), (40, 39, 9), (3, 1, 0)])
def test_sums_are_stamped_and_are_nan_if_a_tag_differs(device, ranks, odd, tokens):
    y, rows = (torch.full((9, width), 2.0, dtype=torch.bfloat16, device=device) for width in (1104, 1112))
    slot_to_row, mismatch = torch.arange(tokens, dtype=torch.int32, device=device)[:, None], host_words(ranks, device)
    for tag in (1 << 60, 2 << 60):  # the first mismatch stays
        tags = torch.tensor([[tag * (rank != odd), rank] for rank in range(ranks)], device=device)[:, 0]
        check, sums = TagCheck(tags, mismatch, stamp=tag + 1), rows[:tokens, :1100]
        group_kernels_for(device).sum_rows(y[:, :1100], slot_to_row, sums, check)
        assert rows.view(torch.int64)[:tokens, -2].tolist() == [tag + 1] * tokens
        assert (sums == 2 if odd is None else sums.isnan()).all() and (rows[:, -4:] == 2).all()
        assert mismatch.tolist() == [0 if odd is None else -1 if r == odd else 1 << 60 for r in range(ranks)]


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
        kernels.sort_many_by_expert(counts.new_empty, ids.to(device), slot_to_row, counts, fault, load, progress)
        return slot_to_row, counts, progress, fault, load

    assert all(map(same_bits, results(group_kernels_for(CUDA), CUDA), results(reference, "cpu")))


@pytest.mark.parametrize("seed", range(16))
def test_a_barrier_lists_and_one_call_permutes_the_arrivals_as_the_separate_steps_do(device, seed):
    sizes, each, batches = problem(seed)
    kernels, batches = group_kernels_for(device), [[t.to(device) for t in batch] for batch in batches]
    all_buffers, ends = Rehearsal(sizes, each, batches).all_buffers, []
    most = sum(len(batch[0]) for batch in batches) + 3
    for buffers, batch in zip(all_buffers, batches, strict=True):
        reply_rows, words = batch[1].new_empty(len(batch[0]), sizes.replies_a_token), host_words(2, device).split(1)
        ends.append(PhaseEnd(DISPATCH, Flag.FIXED, len(batch[0]), reply_rows, most, most * sizes.slots, 5.0, *words))
        kernels.send_rows(buffers, *batch, each, reply_rows)
        kernels.barrier(buffers, ends[-1], waits=False)

    def results(buffers, end, together):
        shapes = (most,), *[(most, sizes.slots)] * 3, (each,), (PROGRESS_WORDS,), *[(most * sizes.slots,)] * 2
        tables = [torch.full(shape, 9, dtype=torch.int32, device=device) for shape in shapes]
        places, ids, weights, slot_to_row, counts, progress, row_weights, row_to_token = tables
        arrivals = places, ids, weights.view(torch.float32)
        rows = PermutedRows(
            buffers.tokens, counts, row_weights.view(torch.float32), progress, row_to_token=row_to_token
        )
        kernels.barrier(buffers, end, signals=False, arrivals=arrivals if together else None)
        if together:
            routing = Routing(*arrivals[1:])
            kernels.permute_arrivals(ids.new_empty, buffers.tokens, places, routing, rows, slot_to_row, None, None)
        else:
            kernels.list_arrivals(buffers, *arrivals)
            kernels.sort_by_expert(ids, slot_to_row, counts, progress=progress)
            kernels.place_rows(buffers.tokens, places, buffers.tokens, (slot_to_row, arrivals[2], rows))
        weights[places < 0] = 0
        return tables

    for buffers, end in list(zip(all_buffers, ends, strict=True))[-3:]:
        assert all(map(same_bits, results(buffers, end, True), results(buffers, end, False)))
