"""Moves the shared expert of a transformers block into its `Experts`, if trials show that the result is the same."""

import copy
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moe_kernels.formats import FLOATS
from moe_runtime.layer.fp8_formats import FP8_FORMATS
from moe_runtime.models.model_experts import Form, is_close, probe_pairs, stored_format
from moe_runtime.models.unmodified import is_untouched, unmodified_class_name

_SHARED_NAMES = "shared_experts", "shared_expert", "shared_mlp"
_ROUTER_NAMES = "gate", "router"
_SHARED_GATE = "shared_expert_gate"
# By the activation's halves: the ways in which a shared expert names the rows of its first matrix.
_FIRST_NAMES: dict[int, list[tuple[str, ...]]] = {2: [("gate_proj", "up_proj"), ("gate_up_proj",)], 1: [("up_proj",)]}


class Fusion(NamedTuple):
    """The names of a block's children, and what it does with them."""

    shared: str
    first: tuple[str, ...]  # the shared expert's linear layers before its activation
    router: str
    scale: float  # of the routed experts' output
    routes_by_token: bool  # DeepSeek-V4's first layers look the experts up by the token's id

    def weights(self, tensors: dict[str, Tensor], prefix: str = "") -> tuple[Tensor, Tensor]:
        """gate_up [2W, H] (or up [W, H], without a gate) and down [H, W], from a state dict of the block."""
        *first, down = (tensors[key] for key in self.keys(prefix))
        return torch.cat(first), down

    def tensors(self, gate_up: Tensor, down: Tensor, prefix: str) -> dict[str, Tensor]:
        """Undoes `weights`."""
        return dict(zip(self.keys(prefix), (*gate_up.chunk(len(self.first)), down), strict=True))

    def keys(self, prefix: str) -> list[str]:
        return [f"{prefix}{self.shared}.{name}.weight" for name in (*self.first, "down_proj")]


def _forward(children: dict[str, Any], fusion: Fusion, hidden_states: Tensor, input_ids: Any = None) -> Tensor:
    x, router = hidden_states.reshape(-1, hidden_states.shape[-1]), children[fusion.router]
    _, weights, ids = router(x, input_ids) if fusion.routes_by_token else router(x)
    weights = weights if fusion.scale == 1 else weights * fusion.scale
    gate = children.get(_SHARED_GATE)
    shared_weights = None if gate is None else gate(x).sigmoid()[:, 0]
    return children["experts"](x, ids, weights, shared_weights=shared_weights).view(hidden_states.shape)


def _is_plain_linear(module: Any) -> bool:
    if type(module) is not nn.Linear or module.bias is not None:
        return False
    weight = module.weight
    return type(weight) is nn.Parameter and weight.dtype in FLOATS and weight.numel() > 0 and not weight.is_meta


def _with_children(module: Any, children: dict[str, Any]) -> Any:
    """A copy in training mode, which shows any noise or dropout."""
    trial = copy.copy(module)
    trial._modules, trial.training = module._modules | children, True
    return trial


def _has_activation(mlp: Any, first: tuple[str, ...], form: Form) -> bool:
    """Runs it with an intermediate size of one, and linear layers that pass on a given gate and up."""
    gate, up = (part.reshape(-1, 1) for part in probe_pairs())
    outputs = {"gate_proj": gate, "up_proj": up, "gate_up_proj": torch.cat([gate, up], 1)}
    linears = {name: (lambda _, name=name: outputs[name]) for name in first} | {"down_proj": lambda rows: rows}
    return is_close(form.activate(gate, up), _with_children(mlp, linears).forward(up))


def _adds_outputs(block: Any, fusion: Fusion) -> bool:
    """Runs the block's `forward` and ours, with cheap functions for its children."""
    hidden = getattr(block, fusion.shared).down_proj.out_features
    x = torch.randn(2, 3, hidden, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")

    def router(x: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
        logits = x.flatten(0, -2)[:, :2] + len(others)
        return logits, logits.sigmoid(), logits.argsort()

    def routed(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return x.cos() * (weights * (ids + 1)).sum(1, keepdim=True)

    def layer(x: Tensor, ids: Tensor, weights: Tensor, shared_weights: Tensor | None) -> Tensor:
        return routed(x, ids, weights) + x.sin() * (1 if shared_weights is None else shared_weights[:, None])

    children: dict[str, Any] = {fusion.router: router, "experts": routed, fusion.shared: torch.sin}
    if _SHARED_GATE in block._modules:
        children[_SHARED_GATE] = lambda x: x[..., -1:]
    others = [child for name, child in block._modules.items() if name not in children]
    if not all(type(child) is nn.Identity and is_untouched(child) for child in others):
        return False
    want, got = _with_children(block, children).forward(x.clone()), _forward(children | {"experts": layer}, fusion, x)
    return got.shape == want.shape and torch.allclose(got, want, 1e-4, 1e-5)


def _first_names(mlp: Any, form: Form) -> tuple[str, ...] | None:
    """None unless all of its tensors are the weights of plain linear layers."""
    for first in _FIRST_NAMES[form.halves]:
        linears = [getattr(mlp, name, None) for name in (*first, "down_proj")]
        if all(map(_is_plain_linear, linears)) and len(mlp.state_dict()) == len(linears):
            return first
    return None


@torch.no_grad()
def fusion_of(block: Any, form: Form) -> Fusion | None:
    """None unless the block has a shared expert that a layer of this form reproduces."""
    if not unmodified_class_name(block) or "forward" in vars(block) or form.bias or form.normed:
        return None
    shared, router = (next(filter(block._modules.get, names), None) for names in (_SHARED_NAMES, _ROUTER_NAMES))
    if not shared or not router or "experts" not in block._modules:
        return None
    if stored_format(block.experts) not in FP8_FORMATS:  # only those quantise the shared expert's floats
        return None
    mlp = getattr(block, shared)
    if not unmodified_class_name(mlp) or type(mlp).__module__ != type(block).__module__:
        return None
    # A hook on `experts` would see the shared expert's output added to theirs.
    if not (first := _first_names(mlp, form)) or not all(map(is_untouched, (block.experts, *mlp.modules()))):
        return None
    scales = 1, getattr(block, "routed_scaling_factor", 1)  # most blocks leave it to their router
    fusions = (Fusion(shared, first, router, scale, bool(getattr(block, "is_hash", False))) for scale in scales)
    try:
        with torch.autocast("cpu", enabled=False), torch.random.fork_rng([]):
            return (
                next(filter(partial(_adds_outputs, block), fusions), None)
                if _has_activation(mlp, first, form)
                else None
            )
    except (AttributeError, RuntimeError, TypeError, ValueError):  # its children take or give other things
        return None


def _absorb_stored(fusion: Fusion, block: Any, stored: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Lets the block load a state dict from one whose shared expert was a module of its own."""
    if not all(key in stored for key in fusion.keys(prefix)):
        return
    layer, inner = block.experts.parallel, f"{prefix}experts.parallel."
    layer._take_format(theirs := layer._weights.format_in(stored, f"{inner}_weights.", with_shared=False))
    layer.load_shared(*fusion.weights(stored, prefix))
    for key in fusion.keys(prefix):
        del stored[key]
    layer._weights.convert_entries(stored, f"{inner}_weights.", theirs)
    for key, own in layer.state_dict(prefix=inner).items():
        if key in stored and stored[key].shape[1:] == own.shape[1:]:  # the shared expert's pieces come last
            stored[key] = torch.cat([stored[key], own[len(layer.local_experts) :].to(stored[key].device)])


def fusion_in(block: nn.Module) -> Fusion | None:
    """The one that `drop_shared_expert` has applied to the module, if any."""
    return vars(block).get("_moe_runtime_fusion")


def drop_shared_expert(block: nn.Module, fusion: Fusion) -> None:
    """For a block whose layer holds `fusion.weights`."""
    delattr(block, fusion.shared)
    vars(block)["_moe_runtime_fusion"] = fusion
    # Bound to the block itself, it would form a cycle, and the weights would outlive the model until a collection.
    block.forward = partial(_forward, block._modules, fusion)
    block.register_load_state_dict_pre_hook(partial(_absorb_stored, fusion))
