"""Mapping GPU memory among ranks that have done so on different groups before."""

import logging
from contextlib import ExitStack, nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from helpers import CUDA, float_weights, same_bits, tokens
from moe_dispatch.communicator import Communicator
from moe_dispatch.peer import symmetric
from moe_runtime import Experts
from ranks import run_ranks

UNEVEN = "rank 1 has made more symmetric buffers than rank 0.*torch 2.15"


def _without_cuda(stack):
    """Stands in for torch's CUDA calls, and returns the stand-in for the one that would hang."""
    allocator = mock.Mock(empty_strided_p2p=lambda shape, _, dtype, device: torch.empty(shape, dtype=dtype))
    stack.enter_context(mock.patch.object(symmetric, "_SymmetricMemory", allocator))
    stack.enter_context(mock.patch.multiple(torch.cuda, current_stream=mock.Mock(), device=nullcontext))
    return stack.enter_context(mock.patch("torch.distributed._symmetric_memory.rendezvous"))


def _counts(world, device):
    rank, pair = world.rank(), dist.new_group([1, 2])

    def share(group, ranks):
        return symmetric._on_gpus(Communicator(group, 20), device, 4096, ranks)

    with ExitStack() as stack:
        rendezvous = _without_cuda(stack)
        stack.enter_context(mock.patch.object(torch, "__version__", type(torch.__version__)("2.14.1+cu130")))
        share(world, range(3))
        if rank:
            share(pair, range(2))
        share(world, [1, 2] if rank else [0])  # only the ranks of a node meet
        with pytest.raises(symmetric.NoSharedMemoryError, match=UNEVEN):
            share(world, range(3))
        assert rendezvous.call_count == (3 if rank else 1)
        stack.enter_context(mock.patch.object(torch, "__version__", type(torch.__version__)("2.15.0+cu132")))
        assert len(share(world, range(3))) == 3


def test_uneven_counts_are_refused_on_every_rank_where_torch_would_hang():
    run_ranks(_counts, 3, torch.device("cpu"))


def _after_a_subgroup(world, device):
    pair, weights, batch = dist.new_group([1, 2]), float_weights(6, 128, 128, device), tokens(5, 128, 6, 2, device)
    options, is_old = {"batch_invariant": True, "max_tokens": 16}, torch.__version__ < "2.15"
    want = Experts.from_weights(*weights, **options)(*batch)
    if world.rank():
        Experts.from_weights(*weights, pair, dispatcher="peer", **options)(*batch)  # the first call makes the buffers
    layer = Experts.from_weights(*weights, world, **options)
    with mock.patch.object(logging.getLogger("moe_runtime"), "log") as log:
        got = layer(*batch)
    assert same_bits(got, want) and layer.dispatcher == ("collective" if is_old else "peer")
    assert log.call_args.args[0] == (logging.WARNING if is_old else logging.INFO)


@pytest.mark.gpu
def test_auto_does_not_hang_after_some_ranks_have_had_a_group_of_their_own():
    run_ranks(_after_a_subgroup, 3, CUDA)
