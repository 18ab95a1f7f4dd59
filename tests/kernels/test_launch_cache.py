"""A repeated call reuses its launch. That must never make it stale, or let a wrong argument pass."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from helpers import CUDA, numbers, random_fp8, strided
from kernel_checks import close
from moe_kernels import deep_gemm, dense_gemm, grouped_gemm, grouped_weight_gradient, weight_gradient

pytestmark = pytest.mark.gpu


def calls():
    """Each GEMM with its operands, the rows in a block of the second's scales, and any counts."""
    x = random_fp8(128, 256, device=CUDA)
    by_block, by_row = random_fp8(256, 256, block_rows=128, device=CUDA), random_fp8(256, 256, device=CUDA)
    rows, depth = (torch.tensor([size], dtype=torch.int32, device=CUDA) for size in (128, 256))
    return [
        (dense_gemm, x, by_block, 128, []),
        (grouped_gemm, x, (by_block[0][None], by_block[1][None]), 128, [rows]),
        (weight_gradient, x, by_row, 1, []),
        (grouped_weight_gradient, x, by_row, 1, [depth]),
    ]


@pytest.mark.parametrize("arrange", [torch.clone, strided])
@pytest.mark.parametrize("own_out", [False, True])
def test_new_contents_are_read(arrange, own_out):
    for gemm, x, weights, block_rows, counts in calls():
        x = tuple(map(arrange, x))
        out = arrange(gemm(x, weights, *counts)) if own_out else None
        for _ in range(4):
            x[0].copy_(random_fp8(128, 256, device=CUDA)[0])
            want = numbers(x) @ numbers(weights, block_rows).squeeze().T
            assert close(gemm(x, weights, *counts, out).squeeze(), want, 4e-3)


def test_converted_counts_are_read_anew():
    for gemm, x, weights, _, counts in calls()[1::2]:
        counts = counts[0].long()
        out = gemm(x, weights, counts)
        assert not gemm(x, weights, counts.zero_(), out.zero_()).any()


def test_another_view_of_the_same_memory_is_checked():
    for gemm, x, weights, _, counts in calls():
        out = gemm(x, weights, *counts)
        with pytest.raises(TypeError, match=r"has dtype torch\.uint8"):
            gemm((x[0].view(torch.uint8), x[1]), weights, *counts, out)
        with pytest.raises(ValueError, match="out has shape"):
            gemm(x, weights, *counts, out[..., :8])


def test_a_padded_layout_is_read_anew():
    x, weights = random_fp8(128, 256, device=CUDA), random_fp8(2, 64, 256, block_rows=128, device=CUDA)
    out, ids = torch.empty(128, 64, dtype=torch.bfloat16, device=CUDA), torch.empty(128, dtype=torch.int32, device=CUDA)
    for expert in 0, 1, 0, 1:
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(x, weights, out, ids.fill_(expert))
        assert close(out, numbers(x) @ numbers(weights, 128)[expert].T, 4e-3)


def test_a_repeat_runs_on_the_current_stream_and_thread():
    for gemm, x, weights, _, counts in calls():
        out = gemm(x, weights, *counts)
        want, graph = out.clone(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            gemm(x, weights, *counts, out)
        out.zero_()
        graph.replay()
        assert torch.equal(out, want)
        with ThreadPoolExecutor(1) as fresh_thread:
            assert torch.equal(fresh_thread.submit(gemm, x, weights, *counts, out.zero_()).result(), want)


def test_scratch_memory_is_returned():
    gemm, x, weights, _, counts = calls()[-1]
    out = gemm(x, weights, *counts)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    gemm(x, weights, *counts, out)
    assert torch.cuda.memory_allocated() == before < torch.cuda.max_memory_allocated()


def test_no_tensor_is_kept_alive():
    gemm, x, weights, _, _ = calls()[0]
    alive = [weakref.ref(tensor) for tensor in (*x, *weights, gemm(x, weights))]
    del x, weights
    assert not any(reference() is not None for reference in alive)
