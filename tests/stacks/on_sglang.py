"""The real SGLang's calls of DeepGEMM and its linear layers, on a GPU if there is one. See test_stacks.py."""

import logging.handlers
import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import cpu_torchvision  # noqa: F401
import pytest
import torch
from call_sites import misfits

from helpers import ACTIVATION_ERROR, FP8, error, fp8_weights, mlp_oracle, numbers, random_fp8

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def on_device(*tensors):
    return tuple(tensor.to(DEVICE) for tensor in tensors)


def gemms():
    import deep_gemm
    from sglang.srt.layers.deep_gemm_wrapper import entrypoint

    entrypoint.deep_gemm = deep_gemm  # which SGLang imports only where it will use it
    a, b = random_fp8(256, 384), random_fp8(2, 192, 384, block_rows=128)
    want, owners = numbers(a) @ numbers(b, 128).mT, torch.tensor([0] * 70 + [-1] * 58 + [1] * 128, dtype=torch.int32)
    a, b, (out, owners) = on_device(*a), on_device(*b), on_device(torch.zeros(256, 192).bfloat16(), owners)
    entrypoint.gemm_nt_f8f8bf16(a, (b[0][1], b[1][1]), out)
    assert error(out, want[1]) < 0.004
    entrypoint.grouped_gemm_nt_f8f8bf16_contig(a, b, out.zero_(), owners)
    assert error(out[:70], want[0, :70]) < 0.004 and error(out[128:], want[1, 128:]) < 0.004


def linear_layer(x, weight, scales=None):
    from sglang.srt.layers.quantization.fp8_utils import dispatch_w8a8_block_fp8_linear

    from moe_runtime.stacks.sglang import deep_gemm as ours

    with patch.object(ours, "dense_gemm", wraps=ours.dense_gemm) as dense_gemm:
        got = dispatch_w8a8_block_fp8_linear([128, 128])(x, weight[0], [128, 128], weight[1], input_scale=scales)
    assert dense_gemm.call_count == 1
    return got


def linear_layers():
    for rows in 5, 300:
        a, b = random_fp8(rows, 256), random_fp8(192, 256, block_rows=128)
        x, scales = on_device(*a)
        assert error(linear_layer(x, on_device(*b), scales), numbers(a) @ numbers(b, 128).T) < 0.004


def linear_layers_that_quantise():
    """With a GPU kernel of SGLang's."""
    for rows in 5, 300:
        x, b = torch.randn(rows, 256).bfloat16(), random_fp8(192, 256, block_rows=128)
        assert error(linear_layer(x.to(DEVICE), on_device(*b)), x.float() @ numbers(b, 128).T) < 0.035


def indexer_inputs(queries, keys):
    """The queries, their heads' weights, the keys, their scales, and every logit."""
    q, weights = torch.randn(queries, 64, 128).to(FP8), torch.rand(queries, 64)
    k, scales = torch.randn(keys, 128).to(FP8), torch.rand(keys) + 0.5
    return q, weights, k, scales, ((q.float() @ k.float().T).relu() * weights[..., None]).sum(1) * scales


def logits():
    from sglang.srt.layers.attention.dsa.utils import resolve_fp8_mqa_logits_fn

    *inputs, want = indexer_inputs(5, 301)
    ranges = [(0, 1), (0, 30), (40, 128), (40, 300), (129, 301)]
    q, weights, keys, scales, starts, ends = on_device(*inputs, *torch.tensor(ranges).int().T.contiguous())
    got = resolve_fp8_mqa_logits_fn()(q, (keys, scales), weights, starts, ends, clean_logits=False)
    assert got.shape == want.shape and got.stride(0) % 4 == 0  # as SGLang's top-k needs
    for row, (start, end) in enumerate(ranges):
        assert error(got[row, start:end], want[row, start:end]) < 0.002


def paged_logits():
    """One request and several, and two tokens of each as in speculative decoding."""
    from sglang.kernels.ops.attention.dsa import paged_mqa_logits as wrappers
    from sglang.srt.layers.attention.dsa import utils

    for lengths in [[200]], [[30], [256], [129]], [[64, 65], [199, 200]]:
        lengths, order = torch.tensor(lengths).int(), torch.tensor([2, 0, 3, 1])
        (requests, tokens), rows = lengths.shape, lengths.numel()
        q, weights, keys, scales, want = indexer_inputs(rows, 256)
        pages = torch.cat([part.view(4, -1).view(torch.uint8) for part in (keys, scales)], 1).view(4, 64, 1, 132)
        inputs = on_device(q, pages[order], weights, lengths, order.argsort().int().repeat(rows, 1))
        schedule = utils.resolve_paged_mqa_logits_metadata_fn()(inputs[3], 64, 132)
        arguments = utils.resolve_fp8_paged_mqa_logits_fn(), *inputs, schedule, 256
        if tokens == 1:
            got = wrappers.deepgemm_paged_mqa_logits_split(*arguments, q_offset=rows)
        else:
            got = wrappers.deepgemm_paged_mqa_logits_native(*arguments, q_offset=rows, B=requests, next_n=tokens)
        assert got.shape == want.shape and got.stride(0) % 4 == 0
        for row, length in enumerate(lengths.flatten()):
            assert error(got[row, :length], want[row, :length]) < 0.002


def experts():
    from sglang.srt.layers.moe.moe_runner import deep_gemm as runner
    from sglang.srt.layers.moe.moe_runner.base import MoeRunnerConfig

    from moe_runtime.stacks.sglang import experts as ours

    (gate_up, down), rows, counts = fp8_weights(2, 256, 128), random_fp8(2, 8, 256), torch.tensor([3, 8]).int()
    weights = runner.DeepGemmMoeQuantInfo(
        *on_device(gate_up[0], down[0]), True, *on_device(gate_up[1], down[1]), [128, 128]
    )
    batch = runner.DeepGemmRunnerInput(*on_device(*rows), True, counts.to(DEVICE), 4)
    ours.get_parallel = lambda: SimpleNamespace(tp_group=SimpleNamespace(world_size=1))  # there is no server
    ours.use_symmetric_memory, ours.is_allocation_symmetric = lambda *args, **options: torch.no_grad(), bool
    for name in "_run_masked_gemm", "_run_masked_bf16_gemm":
        setattr(runner.DeepGemmRunnerCore, name, lambda *args: "their own")

    def run(state, **options):
        core = runner.DeepGemmRunnerCore(MoeRunnerConfig(**options))
        return core.run(batch, weights, state, hooks=None).hidden_states

    out = run({})
    for expert, count in enumerate(counts):
        want = mlp_oracle(numbers(rows)[expert, :count], *(numbers(w, 128)[expert] for w in (gate_up, down)))
        assert error(out[expert, :count], want) < ACTIVATION_ERROR
    for options in ({"swiglu_limit": 7.0}, {"gemm1_alpha": 1.7}, {"gemm1_clamp_limit": 7.0}, {"activation": "situ"}):
        assert run({}, **options) == "their own"
    assert run({"down_gemm_overlap_args": object()}) == "their own"
    weights.use_fp8, weights.w13_weight = False, weights.w13_weight.bfloat16()
    assert run({}) == "their own"


def start_worker():
    """As in a scheduler's process, SGLang's layers are imported before the plugins load."""
    from sglang.srt.layers.moe.moe_runner import deep_gemm  # noqa: F401
    from sglang.srt.plugins import load_plugins

    load_plugins()


def warnings_of(check):
    """Ours, such as that a call was left to the server's kernels."""
    import deep_gemm

    assert "_moe_runtime" in vars(deep_gemm) or deep_gemm.__name__ == "moe_kernels.deep_gemm"
    logging.getLogger("moe_runtime").addHandler(handler := logging.handlers.BufferingHandler(100))
    torch.manual_seed(0)
    check()
    return [record.getMessage() for record in handler.buffer if record.levelno >= logging.WARNING]


def new_worker(has_deep_gemm):
    with pytest.MonkeyPatch.context() as variables:
        variables.setenv("MOE_RUNTIME_KERNELS", "1")
        variables.setenv("SGLANG_JIT_DEEPGEMM_PRECOMPILE", "0")
        variables.setenv("SGLANG_ENABLE_JIT_DEEPGEMM", str(int(has_deep_gemm)))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start_worker) as pool:
            yield lambda check: pool.submit(warnings_of, check).result()


@pytest.fixture(scope="module")
def worker_without_deep_gemm():
    yield from new_worker(False)


@pytest.fixture(scope="module")
def worker_with_deep_gemm():
    yield from new_worker(True)


@pytest.mark.parametrize("check", [linear_layers, pytest.param(linear_layers_that_quantise, marks=pytest.mark.gpu)])
def test_without_deep_gemm_the_linear_layers_are_ours(worker_without_deep_gemm, check):
    assert not worker_without_deep_gemm(check)


@pytest.fixture
def worker(request):
    """SGLang uses DeepGEMM only beside a GPU."""
    return request.getfixturevalue("worker_with_deep_gemm" if DEVICE.type == "cuda" else "worker_without_deep_gemm")


@pytest.mark.parametrize("check", [gemms, logits, paged_logits])
def test_a_spawned_worker_computes_with_our_kernels(worker, check):
    assert not worker(check)


def test_the_masked_runner_is_ours_for_plain_swiglu(worker):
    (warning,) = worker(experts)
    assert "not plain SwiGLU" in warning


def test_unasked_it_offers_the_backend_and_imports_no_kernels(monkeypatch):
    monkeypatch.delenv("MOE_RUNTIME_KERNELS", raising=False)
    program = """
import cpu_torchvision, sys
from sglang.srt import plugins, server_args
plugins.load_plugins()
assert "moe_runtime" in server_args.MOE_RUNNER_BACKEND_CHOICES and "moe_kernels" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parent, check=True)


def test_its_call_sites_fit_our_signatures():
    called, refused = misfits("sglang")
    assert {"fp8_gemm_nt", "m_grouped_fp8_gemm_nt_contiguous", "fp8_mqa_logits", "fp8_paged_mqa_logits"} < called
    # A GEMM that signals its progress to the combine stays with DeepGEMM.
    assert refused == {("fp8_m_grouped_gemm_nt_masked", word) for word in ("enable_overlap", "max_block_n", "signal")}
