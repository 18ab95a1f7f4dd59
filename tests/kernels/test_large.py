"""Tensors past 2^31 elements."""

import pytest
import torch

from accuracy import (
    assert_accurate,
    quantized_layer,
    quantized_mlp,
)
from helpers import (
    CUDA,
    FP8,
    fp8_weights,
    random_fp8,
    same_bits,
    tokens,
)
from moe_kernels import quantize
from moe_runtime import Experts, expert_mlp


@pytest.mark.gpu
@pytest.mark.large
def test_56000_tokens_in_one_chunk():
    weights = fp8_weights(8, 7168, 128, CUDA)
    x, ids = torch.randn(56000, 7168, device=CUDA, dtype=torch.bfloat16), torch.randint(8, (56000, 8), device=CUDA)
    batch = x, ids, torch.rand(56000, 8, device=CUDA)
    got = Experts.from_weights(*weights, max_tokens=56000)(*batch)
    assert_accurate(got[::97], quantized_layer(*(t[::97] for t in batch), *weights))
    assert same_bits(got, Experts.from_weights(*weights)(*batch))


@pytest.mark.gpu
@pytest.mark.large
def test_rows_past_2_to_the_32_elements():
    x = torch.randn(2**20 + 5, 4096, device=CUDA, dtype=torch.bfloat16)
    assert all(same_bits(whole[-9:], tail) for whole, tail in zip(quantize(x), quantize(x[-9:]), strict=True))


def sparse_pair(experts, rows, columns, device):
    """Weights whose last expert alone is filled in: on a CPU the rest is never touched, so costs no memory."""
    last = random_fp8(rows, columns, block_rows=128, device=device)
    values = torch.empty(experts, rows, columns, dtype=FP8, device=device)
    values[-1] = last[0]
    return (values, last[1].expand(experts, -1, -1)), last


def test_512_experts_of_4096_by_1024(device):
    (gate_up, first), (down, second) = sparse_pair(512, 2048, 4096, device), sparse_pair(512, 4096, 1024, device)
    x, ids, weights = tokens(70, 4096, 512, 1, device)
    got = Experts.from_local(gate_up, down, top_k=1, max_tokens=70)(x, ids.fill_(511), weights)
    assert_accurate(got, quantized_mlp(x, first, second, weights[:, 0]))


def test_masked_rows_past_2_to_the_31_elements(device):
    (gate_up, first), (down, second) = sparse_pair(130, 256, 4096, device), sparse_pair(130, 4096, 128, device)
    live = random_fp8(100, 4096, device=device)
    rows = torch.empty(130, 4096, 4096, dtype=FP8, device=device), torch.empty(130, 4096, 32, device=device)
    rows[0][-1, :100], rows[1][-1, :100] = live
    got = expert_mlp(rows, gate_up, down, torch.tensor([0] * 129 + [100], device=device))
    assert_accurate(got[-1, :100], quantized_mlp(live, first, second))
