"""The real SGLang, on the CPU. See test_stacks.py."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import cpu_torchvision  # noqa: F401
import torch
from call_sites import misfits

from helpers import ACTIVATION_ERROR, error, fp8_weights, mlp_oracle, numbers, random_fp8


def gemms(runner):
    import deep_gemm
    from sglang.srt.layers.deep_gemm_wrapper import entrypoint

    entrypoint.deep_gemm = deep_gemm  # which SGLang imports only beside a GPU
    a, b, out = random_fp8(256, 384), random_fp8(2, 192, 384, block_rows=128), torch.zeros(256, 192).bfloat16()
    want = numbers(a) @ numbers(b, 128).mT
    entrypoint.gemm_nt_f8f8bf16(a, (b[0][1], b[1][1]), out)
    assert error(out, want[1]) < 0.004
    owners = torch.tensor([0] * 70 + [-1] * 58 + [1] * 128, dtype=torch.int32)
    entrypoint.grouped_gemm_nt_f8f8bf16_contig(a, b, out.zero_(), owners)
    assert error(out[:70], want[0, :70]) < 0.004 and error(out[128:], want[1, 128:]) < 0.004


def linear_layers_without_deep_gemm(runner):
    """SGLang's own GEMM for them is Triton's, which cannot run here."""
    from sglang.srt.layers.quantization.fp8_utils import dispatch_w8a8_block_fp8_linear

    a, b = random_fp8(5, 256), random_fp8(192, 256, block_rows=128)
    got = dispatch_w8a8_block_fp8_linear([128, 128])(a[0], b[0], [128, 128], b[1], input_scale=a[1])
    assert error(got, numbers(a) @ numbers(b, 128).T) < 0.004


def experts(runner):
    from sglang.srt.layers.moe.moe_runner.base import MoeRunnerConfig

    from moe_runtime.stacks.sglang import experts as ours

    (gate_up, down), rows, counts = fp8_weights(2, 256, 128), random_fp8(2, 8, 256), torch.tensor([3, 8]).int()
    weights = runner.DeepGemmMoeQuantInfo(gate_up[0], down[0], True, gate_up[1], down[1], [128, 128])
    ours.get_parallel = lambda: SimpleNamespace(tp_group=SimpleNamespace(world_size=1))  # there is no server
    ours.use_symmetric_memory, ours.is_allocation_symmetric = lambda *args, **options: torch.no_grad(), bool
    for name in "_run_masked_gemm", "_run_masked_bf16_gemm":
        setattr(runner.DeepGemmRunnerCore, name, lambda *args: "their own")

    def run(state, **options):
        core = runner.DeepGemmRunnerCore(MoeRunnerConfig(**options))
        return core.run(runner.DeepGemmRunnerInput(*rows, True, counts, 4), weights, state, hooks=None).hidden_states

    out = run({})
    for expert, count in enumerate(counts):
        want = mlp_oracle(numbers(rows)[expert, :count], *(numbers(w, 128)[expert] for w in (gate_up, down)))
        assert error(out[expert, :count], want) < ACTIVATION_ERROR
    for options in ({"swiglu_limit": 7.0}, {"gemm1_alpha": 1.7}, {"gemm1_clamp_limit": 7.0}, {"activation": "situ"}):
        assert run({}, **options) == "their own"
    assert run({"down_gemm_overlap_args": object()}) == "their own"
    weights.use_fp8, weights.w13_weight = False, weights.w13_weight.bfloat16()
    assert run({}) == "their own"


def in_a_worker(checks):
    """As in a scheduler's process, SGLang's layers are imported before the plugins load."""
    from sglang.srt.layers.moe.moe_runner import deep_gemm as runner
    from sglang.srt.plugins import load_plugins

    load_plugins()
    torch.manual_seed(0)
    for check in checks:
        check(runner)
    return os.getpid()


def test_a_spawned_worker_computes_with_our_kernels(monkeypatch):
    monkeypatch.setenv("MOE_RUNTIME_KERNELS", "1")
    monkeypatch.setenv("SGLANG_JIT_DEEPGEMM_PRECOMPILE", "0")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(in_a_worker, [gemms, linear_layers_without_deep_gemm, experts]).result() != os.getpid()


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
