"""The whole layer's seeded inputs, and the calls to time."""

from collections.abc import Callable
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from moe_runtime.bench import torch_baseline, vllm_baseline
from moe_runtime.bench.model_inputs import TOP_K, mild_routing, model_weights, zipf_routing
from moe_runtime.bench.trial import LAYER_TOLERANCE, OURS, Trial, has_baseline, relative_error
from moe_runtime.layer.experts import Experts

_SAMPLE = 64  # tokens


def layer(
    experts: int,
    hidden: int,
    intermediate: int,
    tokens: int,
    device: torch.device,
    deep_gemm: ModuleType | None,
    routing: Callable[[int, int, torch.device], tuple[Tensor, Tensor]] = mild_routing,
    with_baselines: bool = True,
) -> Trial:
    """From BF16 tokens and routing to BF16 output, with every expert on this rank.

    Without `with_baselines`, the BF16 layer runs only on the sample of tokens that is checked.
    """
    x = torch.randn(tokens, hidden, device=device, dtype=torch.bfloat16)
    ids, router_weights = routing(tokens, experts, device)
    inputs = x, ids, router_weights
    gate_up, down, bf16 = model_weights(experts, hidden, intermediate, device)
    ours = Experts.from_local(gate_up, down, top_k=TOP_K, max_tokens=tokens)
    calls: dict[str, Callable[[], Tensor]] = {OURS: partial(ours, *inputs)}
    if with_baselines:
        calls["torch BF16"] = torch_baseline.layer(*inputs, *bf16)
        calls |= deep_gemm.layer(*inputs, gate_up, down) if deep_gemm else {}
        calls |= vllm_baseline.layer(*inputs, gate_up, down) if has_baseline("vllm", device) else {}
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
