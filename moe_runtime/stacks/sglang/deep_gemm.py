"""Our kernels under SGLang's dense FP8 GEMMs, its logits, and the GEMMs of `--moe-runner-backend deep_gemm`."""

import importlib
import logging
from typing import Any

import torch
from sglang.srt.layers import deep_gemm_wrapper
from torch import Tensor

from moe_kernels import dense_gemm
from moe_kernels.formats import BLOCK, FP8
from moe_runtime.stacks import rerouting
from moe_runtime.stacks.sglang import features, hook, leaving_to_sglang, log_once
from moe_runtime.stacks.sglang.weights import unsupported_weights


def install() -> None:
    try:
        theirs = importlib.import_module("deep_gemm")
    except (ImportError, OSError, RuntimeError):
        theirs = None
    rerouting.reroute(theirs, "sglang")
    with leaving_to_sglang("the activation between DeepGEMM's masked GEMMs"):
        _fuse_masked_runner()
    with leaving_to_sglang("the linear layers"):
        _take_linear_layers()


def _take_linear_layers() -> None:
    """SGLang settles on DeepGEMM or Triton for them before it loads plugins."""
    if not deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM:
        either = rerouting.in_front(rerouting.on_our_devices(_multiply), "w8a8_block_fp8_matmul_triton")
        hook("sglang.srt.layers.quantization.fp8_utils.w8a8_block_fp8_matmul_triton", "AROUND", either)


def _multiply(
    A: Tensor, B: Tensor, As: Tensor, Bs: Tensor, block_size: list[int], output_dtype: torch.dtype = torch.float16
) -> Tensor:
    """The arguments have SGLang's names."""
    form = list(block_size), A.dtype, As.dtype, Bs.dtype, output_dtype
    if form != ([BLOCK, BLOCK], FP8, torch.float32, torch.float32, torch.bfloat16) or A.dim() != 2:
        raise rerouting.Unsupported(f"blocks of {block_size}, {Bs.dtype} scales and a result in {output_dtype}")
    return dense_gemm((A, As), (B, Bs))


def _fuse_masked_runner() -> None:
    from sglang.srt.layers.moe.moe_runner.deep_gemm import DeepGemmRunnerOutput

    from moe_runtime.stacks.sglang.experts import new_output, rows_of

    def run_masked(core: Any, runner_input: Any, quant_info: Any, running_state: Any, hooks: Any = None) -> Any:
        """Both GEMMs and the activation. SGLang applies the router weights afterwards."""
        if reason := _unsupported_masked(core, runner_input, quant_info, running_state):
            raise rerouting.Unsupported(reason)
        rows, out = rows_of(runner_input), new_output(runner_input.hidden_states)
        counts, expected = runner_input.masked_m, runner_input.expected_m
        gate_up, down = (quant_info.w13_weight, quant_info.w13_scale), (quant_info.w2_weight, quant_info.w2_scale)
        rerouting.served_mlp(rows, gate_up, down, counts, out=out, expected_rows=expected)
        log_once(logging.INFO, "moe-runtime runs the masked layout of the deep_gemm runner")
        return DeepGemmRunnerOutput(hidden_states=out)

    fused = rerouting.in_front(run_masked, "DeepGemmRunnerCore")

    def run(theirs: Any, core: Any, runner_input: Any, *args: Any, **options: Any) -> Any:
        if runner_input.use_masked_gemm:
            return fused(theirs, core, runner_input, *args, **options)
        return theirs(core, runner_input, *args, **options)

    hook("sglang.srt.layers.moe.moe_runner.deep_gemm.DeepGemmRunnerCore.run", "AROUND", run)


def _unsupported_masked(core: Any, runner_input: Any, quant_info: Any, running_state: Any) -> str | None:
    if reason := features.unsupported_config(core.config) or unsupported_weights(quant_info, core.config):
        return reason
    if list(quant_info.block_shape or ()) != [BLOCK, BLOCK]:
        return f"weights that are not in blocks of {[BLOCK, BLOCK]}"
    if core.use_swizzle or features.activation_for(core.config) != "swiglu":
        return "experts that are not plain SwiGLU"
    if running_state.get("down_gemm_overlap_args") is not None:
        return "a GEMM that overlaps the combine"
    return rerouting.unsupported_device(runner_input.hidden_states.device)
