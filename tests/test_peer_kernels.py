"""The kernels of an exchange in one process, where a debugger or memcheck sees every rank."""

import random

import pytest
import torch

from helpers import CUDA, error, same_bits, strided
from moe_kernels import reference
from moe_kernels.backend import group_kernels_for
from moe_kernels.formats import PROGRESS_WORDS
from moe_kernels.mailbox import MailSizes
from moe_runtime.bench.packing_trial import Rehearsal


def problem(seed):
    rng, each = random.Random(seed), 1 + seed % 5
    capacity, hidden = rng.choice([1, 31, 300, 700]), rng.choice([1, 100, 1024, 1100, 2200])
    sizes = MailSizes(rng.choice([1, 2, 3, 8, 32]), capacity, hidden, rng.choice([1, 3, 8, 40]), bool(seed % 2))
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
        positions, counts, progress = (torch.full(size, 9, dtype=torch.int32, device=device) for size in sizes)
        fault, load = torch.zeros(1, dtype=torch.int64, device=device), torch.arange(groups, device=device)
        kernels.route_many(ids.to(device), positions, counts, 0, fault, load, progress)
        return positions, counts, progress, fault, load

    assert all(map(same_bits, results(group_kernels_for(CUDA), CUDA), results(reference, "cpu")))
