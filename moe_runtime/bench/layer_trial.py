"""The whole layer's seeded inputs, and the calls to time."""

from collections.abc import Callable
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from moe_runtime.bench import humming_layer, library_layers, torch_baseline, vllm_baseline
from moe_runtime.bench.model_inputs import TOP_K, mild_routing, model_weights, zipf_routing
from moe_runtime.bench.random_experts import Model
from moe_runtime.bench.trial import LAYER_TOLERANCE, OURS, Trial, has_baseline, relative_error
from moe_runtime.layer.experts import Experts

_SAMPLE = 64  # tokens
_LIBRARIES = {"vllm": vllm_baseline.layer, "hpc": library_layers.hpc_ops, "flashinfer": library_layers.flashinfer}


def layer(
    experts: int,
    hidden: int,
    intermediate: int,
    tokens: int,
    device: torch.device,
    deep_gemm: ModuleType | None,
    routing: Callable[[int, int, torch.device, int], tuple[Tensor, Tensor]] = mild_routing,
    with_baselines: bool = True,
    top_k: int = TOP_K,
) -> Trial:
    """From BF16 tokens and routing to BF16 output, with every expert on this rank.

    Without `with_baselines`, the BF16 layer runs only on the sample of tokens that is checked.
    """
    x = torch.randn(tokens, hidden, device=device, dtype=torch.bfloat16)
    ids, router_weights = routing(tokens, experts, device, top_k)
    inputs = x, ids, router_weights
    gate_up, down, bf16 = model_weights(experts, hidden, intermediate, device)
    ours = Experts.from_local(gate_up, down, top_k=top_k, max_tokens=tokens)
    calls: dict[str, Callable[[], Tensor]] = {OURS: partial(ours, *inputs)}
    if with_baselines:
        calls["torch BF16"] = torch_baseline.layer(*inputs, *bf16)
        calls |= deep_gemm.layer(*inputs, gate_up, down) if deep_gemm else {}
        for package, build in _LIBRARIES.items():
            calls |= build(*inputs, gate_up, down) if has_baseline(package, device) else {}
        if has_baseline("humming", device):
            calls |= humming_layer.layer(Model(experts, hidden, intermediate, top_k), inputs, gate_up, down)
    step = 1 if with_baselines else -(-tokens // _SAMPLE)
    checked = slice((tokens - 1) % step, None, step)  # ends on the last token
    want = torch_baseline.layer(x[checked], ids[checked], router_weights[checked], *bf16)().float()
    weights = 3 * hidden * intermediate
    work = 2 * ids.numel() * weights, len(ids.unique()) * weights + 4 * x.numel()
    return Trial(
        calls,
        lambda got: relative_error(got[checked], want),
        LAYER_TOLERANCE,
        *work,
        workspace_bytes=ours.workspace_bytes,
    )


skewed = partial(layer, routing=zipf_routing)
alone = partial(layer, with_baselines=False)
