"""The `vllm.general_plugins` entry point."""

import functools
import os
from typing import Any

from moe_runtime.stacks import switch

_RELEASE = "0.35"
_COPIED = "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"


def register() -> None:
    if not switch.is_on():
        return
    from vllm.utils import deep_gemm as wrappers
    from vllm.utils import import_utils

    from moe_runtime.stacks import rerouting

    copied = [*filter(None, os.environ.get(_COPIED, "").split(",")), switch.VARIABLE]
    os.environ[_COPIED] = ",".join(dict.fromkeys(copied))
    rerouting.reroute(wrappers._import_deep_gemm(), "vllm")
    for cached in (wrappers._import_deep_gemm, import_utils._has_module):  # they may have found none before
        cached.cache_clear()
    if rerouting.has_release("vllm", _RELEASE):
        from vllm.model_executor.layers.fused_moe.experts.batched_deep_gemm_moe import BatchedDeepGemmExperts

        theirs, either = BatchedDeepGemmExperts.apply, rerouting.in_front(_apply, "BatchedDeepGemmExperts")
        BatchedDeepGemmExperts.apply = functools.wraps(theirs)(
            lambda *args, **options: either(theirs, *args, **options)
        )


def _apply(
    experts: Any,
    output: Any,
    hidden_states: Any,
    w1: Any,
    w2: Any,
    *,
    topk_ids: Any,
    global_num_experts: int,
    a1q_scale: Any,
    expert_tokens_meta: Any,
    **unused: Any,
) -> None:
    """Both GEMMs and the activation, in the masked layout. vLLM applies the router weights afterwards."""
    from moe_runtime.stacks.rerouting import Unsupported, served_mlp

    if experts.activation_config.clamp_limit is not None:
        raise Unsupported("a clamped gate")
    expected = experts.estimate_expected_m(global_num_experts, hidden_states.shape[1], topk_ids.shape[-1])
    weights = (w1, experts.w1_scale), (w2, experts.w2_scale)
    served_mlp(
        (hidden_states, a1q_scale), *weights, expert_tokens_meta.expert_num_tokens, out=output, expected_rows=expected
    )
