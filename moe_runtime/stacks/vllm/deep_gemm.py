"""Our kernels under vLLM's calls of DeepGEMM: the logits, and the GEMMs of `--moe-backend deep_gemm`."""

import functools
import logging
from typing import Any

from vllm.utils import deep_gemm as wrappers
from vllm.utils import import_utils

from moe_runtime.stacks import rerouting
from moe_runtime.stacks.vllm import features, leaving_to_vllm, log_once


@functools.cache
def install() -> None:
    forget = wrappers._import_deep_gemm.cache_clear, import_utils._has_module.cache_clear
    rerouting.reroute(wrappers._import_deep_gemm(), "vllm")
    for clear in forget:  # they may have found no DeepGEMM before
        clear()
    with leaving_to_vllm("the activation between DeepGEMM's masked GEMMs"):
        _fuse_batched_experts()


def _fuse_batched_experts() -> None:
    from vllm.model_executor.layers.fused_moe.experts.batched_deep_gemm_moe import BatchedDeepGemmExperts

    if reason := features.unsupported_interface(BatchedDeepGemmExperts):
        log_once(logging.WARNING, f"moe-runtime takes DeepGEMM's masked GEMMs one by one: {reason}")
        return
    theirs, either = BatchedDeepGemmExperts.apply, rerouting.in_front(_apply, "BatchedDeepGemmExperts")
    BatchedDeepGemmExperts.apply = functools.wraps(theirs)(lambda *args, **options: either(theirs, *args, **options))


def _apply(
    experts: Any,
    output: Any,
    hidden_states: Any,
    w1: Any,
    w2: Any,
    *,
    topk_ids: Any,
    activation: Any,
    global_num_experts: int,
    a1q_scale: Any,
    expert_tokens_meta: Any,
    **unused: Any,
) -> None:
    """Both GEMMs and the activation, in the masked layout. vLLM applies the router weights afterwards."""
    options = experts.activation_config
    if features.unsupported_activation(activation, options) or features.activation_for(activation, options) != "swiglu":
        raise rerouting.Unsupported("experts that are not plain SwiGLU")
    expected = experts.estimate_expected_m(global_num_experts, hidden_states.shape[1], topk_ids.shape[-1])
    weights = (w1, experts.w1_scale), (w2, experts.w2_scale)
    rerouting.served_mlp(
        (hidden_states, a1q_scale), *weights, expert_tokens_meta.expert_num_tokens, out=output, expected_rows=expected
    )
