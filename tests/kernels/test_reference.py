"""A CPU's matmul sums in an order that depends on its operands' strides, for some shapes on some processors."""

import re
from importlib import resources

import pytest
import torch

from helpers import random_fp8, same_bits
from kernel_checks import random_indexer
from moe_kernels import dense_gemm, dequantize, mqa_logits, quantize, weight_gradient
from moe_kernels.activations import SWIGLU
from moe_kernels.reference.activations import from_saved, to_saved

sizes = pytest.mark.parametrize("m, n", [(1, 2000), (2, 2000), (9, 1000), (140, 272), (300, 1), (300, 5)])


def column_major(*tensors):
    return tuple(tensor.mT.contiguous().mT for tensor in tensors)


@sizes
def test_column_major_rows_give_the_same_bits(m, n):
    x, weights = random_fp8(m, 1024), random_fp8(n, 1024, block_rows=128)
    assert same_bits(dense_gemm(column_major(*x), column_major(*weights)), dense_gemm(x, weights))


@sizes
def test_column_major_gradients_give_the_same_bits(m, n):
    a, b = random_fp8(m, 1024), random_fp8(n, 1024)
    assert same_bits(weight_gradient(column_major(*a), column_major(*b)), weight_gradient(a, b))


@pytest.mark.parametrize("count", [1, 5, 40, 700])
def test_column_major_queries_and_keys_give_the_same_bits(count):
    q, weights, (keys, scales) = random_indexer(20, count, 32, 128, "cpu")
    rest = weights, torch.zeros(20, dtype=torch.int32), torch.full((20,), count)
    want = mqa_logits(q, (keys, scales), *rest)
    q, keys = column_major(q, keys)
    assert same_bits(mqa_logits(q, (keys, scales), *rest), want)


def test_activations_are_saved_in_the_order_that_the_kernels_read():
    """With LoRA, PyTorch code saves them on a GPU too, and a kernel reads them."""
    header = (resources.files("moe_kernels") / "cuda/common/saved.cuh").read_text()
    formula = re.search(r"saved_place\(int column\) { return (.*); }", header)[1].replace("/", "//")
    places = [eval(formula, {"column": column}) for column in range(256)]
    gate, up = torch.randn(2, 3, 128)
    (values, scales), want = to_saved(SWIGLU, (gate, up)), quantize(torch.cat([gate, up], 1))
    assert torch.equal(values.float()[:, places], want[0].float()) and torch.equal(scales, want[1])
    assert torch.equal(torch.cat(from_saved(SWIGLU, (values, scales)), 1), dequantize(want))
