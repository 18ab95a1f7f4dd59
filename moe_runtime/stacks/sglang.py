"""The `sglang.srt.plugins` entry point."""

import importlib
from typing import Any

from moe_runtime.stacks import switch

_RELEASE = "1.0"
_RUNNER = "sglang.srt.layers.moe.moe_runner.deep_gemm"


def register() -> None:
    if not switch.is_on():
        return
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    from moe_runtime.stacks import rerouting

    try:
        theirs = importlib.import_module("deep_gemm")
    except (ImportError, OSError, RuntimeError):
        theirs = None
    rerouting.reroute(theirs, "sglang")
    if rerouting.has_release("sglang", _RELEASE):
        fused = rerouting.in_front(_run_masked, "DeepGemmRunnerCore")

        def run(theirs: Any, core: Any, runner_input: Any, *args: Any, **options: Any) -> Any:
            if runner_input.use_masked_gemm:
                return fused(theirs, core, runner_input, *args, **options)
            return theirs(core, runner_input, *args, **options)

        HookRegistry.register(f"{_RUNNER}.DeepGemmRunnerCore.run", run, HookType.AROUND)


def _run_masked(core: Any, runner_input: Any, quant_info: Any, running_state: dict[str, Any], hooks: Any = None) -> Any:
    """Both GEMMs and the activation. SGLang applies the router weights afterwards."""
    import torch

    from moe_runtime.stacks.rerouting import Unsupported, served_mlp

    runner, config = importlib.import_module(_RUNNER), core.config
    extras = core.swiglu_limit, config.gemm1_alpha, config.gemm1_clamp_limit, quant_info.b13, quant_info.b2
    if config.activation != "silu" or not config.is_gated or core.use_swizzle or any(e is not None for e in extras):
        raise Unsupported("experts that are not plain SwiGLU")
    if running_state.get("down_gemm_overlap_args") is not None:
        raise Unsupported("a GEMM that overlaps the combine")
    rows = runner_input.hidden_states, runner_input.hidden_states_scale
    weights = (quant_info.w13_weight, quant_info.w13_scale), (quant_info.w2_weight, quant_info.w2_scale)
    with runner.use_symmetric_memory(runner.get_parallel().tp_group, disabled=not runner.is_allocation_symmetric()):
        out = torch.empty(rows[0].shape, dtype=torch.bfloat16, device=rows[0].device)
    served_mlp(rows, *weights, runner_input.masked_m, out=out, expected_rows=runner_input.expected_m)
    return runner.DeepGemmRunnerOutput(hidden_states=out)
