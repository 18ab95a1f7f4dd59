"""Moves the shared expert of known transformers blocks into their `Experts`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moe_kernels.formats import FLOATS
from moe_runtime.models.unmodified import is_silu, is_untouched, unmodified_class_name

_PLAIN, _GATED = ("shared_experts",), ("shared_expert", "shared_expert_gate")
# A block's children besides `gate` and `experts`, the shared expert first.
_CHILDREN: dict[str | None, tuple[str, ...]] = {
    "DeepseekV2Moe": _PLAIN,
    "DeepseekV3MoE": _PLAIN,
    "Glm4MoeMoE": _PLAIN,
    "Qwen2MoeSparseMoeBlock": _GATED,
}


def _is_plain_linear(module: Any) -> bool:
    if type(module) is not nn.Linear or module.bias is not None:
        return False
    weight = module.weight
    return type(weight) is nn.Parameter and weight.dtype in FLOATS and weight.numel() > 0 and not weight.is_meta


def shared_weights_of(block: Any) -> tuple[Tensor, Tensor] | None:
    """gate_up [2W, H] and down [H, W] of the block's shared expert, if it has one that the layer reproduces."""
    names = _CHILDREN.get(unmodified_class_name(block))
    if not names or "forward" in vars(block) or set(block._modules) != {"gate", "experts", *names}:
        return None
    mlp = getattr(block, names[0])
    if not unmodified_class_name(mlp) or type(mlp).__module__ != type(block).__module__:
        return None
    linears: list[Any] = [getattr(mlp, name, None) for name in ("gate_proj", "up_proj", "down_proj")]
    if not all(map(_is_plain_linear, linears)) or not is_silu(getattr(mlp, "act_fn", None)):
        return None
    # A hook on `experts` would see the shared expert's output added to theirs.
    if len(mlp.state_dict()) != len(linears) or not all(map(is_untouched, (block.experts, *mlp.modules()))):
        return None
    gate, up, down = (linear.weight.detach() for linear in linears)
    return torch.cat([gate, up]), down


def _forward(children: dict[str, Any], hidden_states: Tensor) -> Tensor:
    x = hidden_states.reshape(-1, hidden_states.shape[-1])
    _, weights, ids = children["gate"](x)
    gate = children.get("shared_expert_gate")
    shared_weights = None if gate is None else gate(x).sigmoid()[:, 0]
    return children["experts"](x, ids, weights, shared_weights=shared_weights).view(hidden_states.shape)


def drop_shared_expert(block: nn.Module) -> None:
    """For a block whose layer holds `shared_weights_of(block)`."""
    delattr(block, _CHILDREN[unmodified_class_name(block)][0])
    # Bound to the block itself, it would form a cycle, and the weights would outlive the model until a collection.
    block.forward = partial(_forward, block._modules)
