"""The kernels of messages.cu against the reference, and the reference against a worked example."""

import random

import pytest
import torch

from helpers import CUDA, same_bits
from moe_kernels import native, reference
from moe_kernels.peer_layout import BROKEN_REPORT, LEAST_FATAL_STATUS, NODE_BITS
from moe_kernels.records import Relayed


def ints(low, high, *shape, dtype=torch.int32):
    return torch.randint(low, high, shape, dtype=dtype)


def test_each_destination_numbers_its_tokens_within_its_share():
    addresses, table = torch.tensor([[3, 0], [-1, 2], [2, 3]]).int(), torch.tensor([0, 0, 1, 1]).int()
    outbox, positions, slot_positions = (torch.full(shape, 9).int() for shape in ((8, 2), (3, 2), (3, 2)))
    reference.pad_messages(addresses, table, outbox, positions, slot_positions)
    assert positions.tolist() == [[0, 4], [-1, 5], [-1, 6]]
    assert slot_positions.tolist() == [[8, 1], [-1, 11], [12, 13]]
    assert outbox[:, 1].tolist() == [9, -1, -1, -1, 9, 9, 9, -1]


def pad_messages(draw, tokens, slots, dtype):
    count = draw.choice([1, 2, 3, 40])
    tensors = [ints(-1, 5 * count, tokens, slots), ints(0, count, 5 * count)]
    tensors += [ints(0, 9, count * (tokens + draw.randint(1, 300)), slots + 3, dtype=dtype)]
    tensors += [ints(0, 9, tokens, count), ints(0, 9, tokens, slots), ints(0, 9, count, 3, dtype=torch.int64)]
    has_extras = draw.random() < 0.7

    def arguments(addresses, table, outbox, positions, slot_positions, tags):
        extras = (slot_positions, (tags[:, 1], 5 << 60)) if has_extras else ()
        return addresses, table, outbox[:, 1:-2], positions, *extras

    return tensors, arguments


def read_addresses(draw, tokens, slots, dtype):
    inbox = ints(-1, 50, tokens, slots + 3, dtype=dtype)
    inbox[-1:, 1] = draw.choice([0, -7, 50])
    tensors = [inbox, ints(-1, 9, 50), ints(0, 9, tokens, slots), torch.zeros(1, dtype=torch.int64)]
    return tensors, lambda inbox, *rest: (inbox[:, 1:-2], *rest)


def headers_of(draw):
    headers = torch.full((ranks := draw.choice([1, 3, 70]), 4), 5 << 60)
    headers[:, 2] = torch.arange(ranks)
    headers[draw.randrange(ranks), 0] += draw.choice([0, 0, 1 << 44])
    return headers


def route_relayed(draw, tokens, slots, dtype):
    ranks, has_headers = draw.choice([1, 3, 32]), draw.random() < 0.8
    tensors = [ints(-2, 201, tokens, slots + 3, dtype=dtype), torch.rand(tokens, slots + 1), torch.rand(tokens, 60)]
    tensors += [headers_of(draw), ints(-1, 4 * ranks, 200), torch.ones(1, dtype=torch.int64)]
    tensors += [ints(0, 9, tokens, slots), torch.rand(tokens, slots), ints(0, 9, ranks, tokens)]

    def arguments(addresses, weights, scales, headers, table, report, *out):
        routing = addresses[:, 1:-2], weights[:, 1:]
        return routing, scales[:, 2:58], headers if has_headers else None, table, 4, Relayed(*out), (report, 2 << 40)

    return tensors, arguments


def write_headers(draw, tokens, slots, dtype):
    tensors = [ints(0, 9, tokens + 1, 4, dtype=torch.int64), torch.tensor([16 << 40 | 7]), ints(0, 2, 1)]
    has_status = draw.random() < 0.7
    return tensors, lambda out, report, missing: (out, 5 << 60, (report, missing, 3) if has_status else None)


def judge_replies(draw, tokens, slots, dtype):
    headers = headers_of(draw)
    statuses = 0, 2 << 40 << NODE_BITS, LEAST_FATAL_STATUS - 99, LEAST_FATAL_STATUS, BROKEN_REPORT << NODE_BITS
    headers[draw.randrange(len(headers)), 2] += draw.choice(statuses)
    tensors = [headers, torch.rand(9, 1000).bfloat16(), ints(-1, 8, tokens, slots), torch.zeros(1, dtype=torch.int64)]
    return tensors, lambda headers, replies, *rest: (headers, replies[:, :990], *rest)


@pytest.mark.gpu
@pytest.mark.parametrize("problem", [pad_messages, read_addresses, route_relayed, write_headers, judge_replies])
def test_a_kernel_writes_what_the_reference_does_and_nothing_else(problem):
    for seed in range(60):
        torch.manual_seed(seed)
        draw = random.Random(seed)
        sizes = draw.choice([0, 1, 33, 256, 900]), draw.choice([1, 8, 37]), draw.choice([torch.int16, torch.int32])
        wanted, arguments = problem(draw, *sizes)
        got = [tensor.to(CUDA) for tensor in wanted]
        getattr(reference, problem.__name__)(*arguments(*wanted))
        getattr(native, problem.__name__)(*arguments(*got))
        assert all(same_bits(a.cpu(), b) for a, b in zip(got, wanted, strict=True)), seed
