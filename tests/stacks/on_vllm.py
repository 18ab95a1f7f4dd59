"""The variable in a worker of the real vLLM. See test_stacks.py."""

import functools
import logging
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from call_sites import misfits

from helpers import ACTIVATION_ERROR, FP8, error, fp8_weights, mlp_oracle, numbers, random_fp8

ON_A_GPU = torch.cuda.is_available()  # not from vllm_layers, which only the worker needs to import
DEVICE = torch.device("cuda:0" if ON_A_GPU else "cpu")
LOGITS_ERROR = 2e-3 if ON_A_GPU else 1e-4  # FP8 tensor cores add with fewer bits


def bf16(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16, device=DEVICE)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def indexer(queries):
    """The inputs of the logits over 128 keys, and the result in FP32."""
    q, keys = torch.randn(queries, 32, 128).to(FP8), torch.randn(128, 128).to(FP8)
    weights, scales = torch.rand(queries, 32), torch.rand(128)
    want = ((q.float() @ keys.float().T).relu() * weights[..., None]).sum(1) * scales
    return [tensor.to(DEVICE) for tensor in (q, weights, keys, scales)], want


class Worker:
    """vLLM builds this as it does its own workers, and the checks are its methods."""

    def __init__(self, **options):
        from vllm.utils import deep_gemm

        self.wrappers = deep_gemm
        torch.manual_seed(0)

    def gemms(self):
        a, b, out = (
            random_fp8(256, 384, device=DEVICE),
            random_fp8(2, 192, 384, block_rows=128, device=DEVICE),
            bf16(256, 192),
        )
        want = numbers(a) @ numbers(b, 128).mT
        self.wrappers.fp8_gemm_nt(a, (b[0][1], b[1][1]), out, is_deep_gemm_e8m0_used=False)
        assert error(out, want[1]) < 0.004
        owners = ints([0] * 70 + [-1] * 58 + [1] * 128)
        # On a GPU the helpers are those of vLLM's own DeepGEMM, which raises for a second argument.
        alignment = 128 if ON_A_GPU else self.wrappers.get_theoretical_mk_alignment_for_contiguous_layout(9, 2)
        for layout, options in [(owners, {}), (ints([70, 256]), {"use_psum_layout": True})]:
            with self.wrappers.mk_alignment_scope(alignment):
                self.wrappers.m_grouped_fp8_gemm_nt_contiguous(a, b, out.zero_(), layout, **options)
            assert error(out[:70], want[0, :70]) < 0.004 and error(out[128:], want[1, 128:]) < 0.004
        masked, out = tuple(part.unflatten(0, (2, 128)) for part in a), bf16(2, 128, 192)
        self.wrappers.fp8_m_grouped_gemm_nt_masked(masked, b, out, ints([5, 128]), 64)
        assert error(out[0, :5], want[0, :5]) < 0.004 and error(out[1], want[1, 128:]) < 0.004

    def logits(self):
        (q, weights, keys, scales), want = indexer(2)
        starts, ends = ints([0, 40]), ints([30, 128])
        for dtype, tolerance in (torch.float32, LOGITS_ERROR), (torch.bfloat16, 0.005):
            got = self.wrappers.fp8_fp4_mqa_logits((q, None), (keys, scales), weights, starts, ends, 88, dtype)
            assert got.shape == (2, 88) and got.dtype == dtype
            assert error(got[0, :30], want[0, :30]) < tolerance and error(got[1], want[1, 40:]) < tolerance

    def paged_logits(self):
        for next_n in 1, 2:
            (q, weights, keys, scales), want = indexer(2 * next_n)
            pages = torch.cat([part.view(2, -1).view(torch.uint8) for part in (keys, scales)], 1)
            cache, table = pages.flip(0).view(2, 64, 1, 132), ints([[1, 0]] * 2)
            lengths = ints([[29, 30][-next_n:], [127, 128][-next_n:]])
            schedule = self.wrappers.get_paged_mqa_logits_metadata(lengths, 64, 132)
            queries = q.unflatten(0, (2, next_n)), None
            got = self.wrappers.fp8_fp4_paged_mqa_logits(queries, cache, weights, lengths, table, schedule, 128)
            for row, length in enumerate(lengths.flatten().tolist()):
                assert error(got[row, :length], want[row, :length]) < LOGITS_ERROR

    def experts(self):
        from vllm.model_executor.layers.fused_moe import modular_kernel
        from vllm.model_executor.layers.fused_moe.activation import MoEActivation
        from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
        from vllm.model_executor.layers.fused_moe.experts import batched_deep_gemm_moe

        gate_up, down = fp8_weights(2, 256, 128, DEVICE)
        rows, out = random_fp8(2, 8, 256, device=DEVICE), bf16(2, 8, 256)
        counts = ints([3, 8])

        def apply(limit):
            quantization = fp8_w8a8_moe_quant_config(
                gate_up[1], down[1], block_shape=[128, 128], gemm1_clamp_limit=limit
            )
            batched_deep_gemm_moe.BatchedDeepGemmExperts(layer_config(), quantization, 8, 1).apply(
                output=out,
                hidden_states=rows[0],
                w1=gate_up[0],
                w2=down[0],
                topk_weights=torch.ones(8, 2, device=DEVICE),
                topk_ids=ints([[0, 0]] * 8),
                activation=MoEActivation.SILU,
                global_num_experts=2,
                expert_map=None,
                a1q_scale=rows[1],
                a2_scale=None,
                workspace13=bf16(2, 8, 256),
                workspace2=bf16(2, 8, 128),
                expert_tokens_meta=modular_kernel.ExpertTokensMetadata(counts, None),
                apply_router_weight_on_input=False,
            )

        def their_activation(*args, **options):  # a GPU kernel, which only vLLM's own path reaches
            raise LookupError

        batched_deep_gemm_moe.persistent_masked_m_silu_mul_quant = their_activation
        apply(None)
        for expert, count in enumerate(counts.tolist()):
            want = mlp_oracle(numbers(rows)[expert, :count], *(numbers(w, 128)[expert] for w in (gate_up, down)))
            assert error(out[expert, :count], want) < ACTIVATION_ERROR
        with pytest.raises(LookupError):
            apply(7.0)

    def ray_workers_get_the_variable(self):
        from vllm.ray.ray_env import get_env_vars_to_copy

        assert "MOE_RUNTIME_KERNELS" in get_env_vars_to_copy()

    def linear_layers_are_ours_and_are_compiled_apart(self):
        from vllm import envs
        from vllm.model_executor.kernels import linear

        first = linear._POSSIBLE_FP8_BLOCK_KERNELS[linear.current_platform._enum][0]
        assert first.__name__ == "MoeRuntimeLinearKernel" and envs.compile_factors()["MOE_RUNTIME_KERNELS"]


def layer_config():
    return SimpleNamespace(
        swiglu_limit=None,
        swiglu_alpha=None,
        swiglu_beta=None,
        activation_situ_beta=None,
        activation_situ_linear_beta=None,
    )


@functools.cache
def worker():
    from vllm.v1.worker.worker_base import WorkerWrapperBase
    from vllm_layers import vllm_config

    config = vllm_config(worker_cls=f"{__name__}.Worker")
    config.model_config = SimpleNamespace(supports_multimodal_inputs=False)  # the worker loads no model
    wrapper = WorkerWrapperBase()
    wrapper.init_worker([{"vllm_config": config}])
    return wrapper


def in_a_worker(check):
    """Returns the calls that were left to vLLM's own DeepGEMM, which on a GPU would pass the checks too."""
    with patch.object(logging.getLogger("moe_runtime"), "warning") as warning:
        getattr(worker(), check)()
    return [call.args[1] for call in warning.call_args_list]


@pytest.fixture(scope="module")
def process():
    with (
        patch.dict(os.environ, MOE_RUNTIME_KERNELS="1"),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        yield pool


@pytest.mark.parametrize("check", [name for name in vars(Worker) if not name.startswith("_")])
def test_a_spawned_worker_computes_with_our_kernels(process, check):
    left = process.submit(in_a_worker, check).result()
    assert left == (["BatchedDeepGemmExperts"] if check == "experts" else [])


def test_its_call_sites_fit_our_signatures():
    called, refused = misfits("vllm", "vllm.utils.deep_gemm")
    assert {
        "fp8_gemm_nt",
        "m_grouped_fp8_gemm_nt_contiguous",
        "fp8_fp4_mqa_logits",
        "fp8_fp4_paged_mqa_logits",
    } < called
    # Its wrapper removes the first, and calls again without the second.
    assert refused == {
        ("fp8_gemm_nt", "is_deep_gemm_e8m0_used"),
        ("get_theoretical_mk_alignment_for_contiguous_layout", 1),
    }
