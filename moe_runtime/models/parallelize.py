"""Runs a transformers model's experts on this runtime, through transformers' experts interface."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn, TypeVar

from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

from moe_kernels.checks import check_choice
from moe_runtime.layer.experts import Experts
from moe_runtime.layer.wrappers import is_from_peft
from moe_runtime.models import llama4, normed
from moe_runtime.models.adapters import check_wrapper, guard_merging, keep_names_for_peft, take_over, wrappers_around
from moe_runtime.models.fused_router import fuse_router_of
from moe_runtime.models.fused_shared import Fusion, drop_shared_expert, fusion_of
from moe_runtime.models.model_experts import Form, form_of, is_experts_module, unsupported
from moe_runtime.models.plain import take_plain_names
from moe_runtime.models.rounded_masters import warn_of_rounded_masters
from moe_runtime.models.saving.model import save_pretrained
from moe_scheduling.config import LAYOUTS
from moe_scheduling.workspace import Workspace

_IMPLEMENTATION = "moe_runtime"
_TOP_K_NAMES = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")

Model = TypeVar("Model", bound=nn.Module)


def _forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, **shared: Any) -> Tensor:
    if getattr(module, "has_post_expert_norm", False):
        return normed.forward(module, hidden_states, top_k_index, top_k_weights)
    return module.parallel(hidden_states, top_k_index, top_k_weights, **shared)


def _refuse_to_save(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        "a parallelized model holds only FP8 shards of its experts; save it before parallelize, or call "
        "moe_runtime.save_model with weight_format='fp8'"
    )


def _initialize_weights(model: Any) -> None:
    """transformers' own, which knows nothing of our layers but marks every module that it has been through."""
    fresh = [layer for layer in layers_of(model) if not getattr(layer, "_is_hf_initialized", False)]
    type(model).initialize_weights(model)
    for layer in fresh:
        layer.reset_parameters()


def experts_modules(model: nn.Module) -> list[Any]:
    """The model's experts modules. Raises unless it has some and the runtime computes them all."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model has type {type(model).__name__}; it must be a transformers model")
    if layers_of(model):
        raise ValueError(f"{type(model).__name__} is parallelized already")
    modules = list(filter(is_experts_module, model.modules()))
    for parent in model.modules():
        if isinstance(parent, DistributedDataParallel):
            raise ValueError("the model is under DistributedDataParallel already; call parallelize before wrapping it")
    blocks = blocks_of(model, modules)
    for module, block in zip(modules, blocks, strict=True):
        if llama4.is_llama4_experts(module) and block is not module:
            llama4.check_block(block)
    if not modules:
        raise ValueError(f"{type(model).__name__} has no experts that use transformers' experts interface")
    for module in modules:
        if features := unsupported(module):
            raise ValueError(
                f"{type(model).__name__} is not supported: its {type(module).__name__} has {features}; "
                "moe-runtime computes SwiGLU, a clamped Gate, GeGLU or ungated squared ReLU, from float weights"
            )
    for module, block in zip(modules, blocks, strict=True):
        for wrapper in wrappers_around(block, module):
            check_wrapper(wrapper, module)
    return modules


def top_k_of(module: Any) -> int:
    if llama4.is_llama4_experts(module):
        return 1
    for name in _TOP_K_NAMES:
        if value := getattr(module.config, name, None):
            return max(value) if isinstance(value, list) else value
    raise ValueError(f"{type(module.config).__name__} names no number of experts a token; pass top_k")


def blocks_of(model: nn.Module, modules: list[Any]) -> list[Any]:
    """The parent of each experts module, past PEFT's wrappers, or the module itself if it is the whole model."""
    parents = {child: parent for parent in model.modules() for child in parent.children()}
    blocks = [parents.get(module, module) for module in modules]
    while any("base_layer" in block._modules and block in parents for block in blocks):
        blocks = [parents.get(block, block) if "base_layer" in block._modules else block for block in blocks]
    return blocks


def _layers_for(
    modules: list[Any], blocks: list[Any], forms: list[Form], fusions: list[Fusion | None], group: Any, options: Any
) -> list[Experts]:
    """Modules whose weights are tied, as in DiffusionGemma's encoder and decoder, get the same layer."""
    layers: dict[Any, Experts] = {}
    keys = []
    for module, block, form, fusion in zip(modules, blocks, forms, fusions, strict=True):
        keys.append(key := (form, fusion and block, *(id(getattr(module, name)) for name in form.parameters)))
        if key not in layers:
            shared: dict[str, Any] = {"shared": fusion.weights(block.state_dict())} if fusion else {}
            sized = normed.options_for_slots(options) if form.normed else options
            layers[key] = Experts.from_weights(group=group, **form.arguments(module), **shared, **sized)
    return [layers[key] for key in keys]


def _replace_weights(module: Any, form: Form, layer: Experts) -> None:
    if layer.trainable:
        for name, master in form.masters.items():
            getattr(layer, master).requires_grad_(getattr(module, name).requires_grad)
        module._is_hf_initialized = True  # or transformers would look for the weights that go now
    keep_names_for_peft(module, form)
    for name in form.parameters:
        delattr(module, name)
    module.parallel = layer


def parallelize(
    model: Model,
    group: ProcessGroup | DeviceMesh | None = None,
    *,
    trainable: bool = False,
    fuse_router: bool = True,
    fuse_shared: bool = False,
    **options: Any,
) -> Model:
    """Replaces the model's expert weights by this rank's share in FP8, and returns the model.

    `options` go to each layer's `Experts`. All layers share one workspace, and `top_k` comes from the model's
    configuration. A model that is refused is left as it was.

    With `trainable`, the share is held as master weights, which require gradients where the model's did. If those
    were on the meta device, `init_weights()` after `to_empty()` initialises the layers with the rest of the model.

    With `fuse_router`, the routers that `select_experts` reproduces call it. With `fuse_shared`, the shared
    experts that the layer reproduces move into it, and are FP8 too.
    """
    from transformers.integrations.moe import ExpertsInterface

    modules = experts_modules(model)
    blocks, forms = blocks_of(model, modules), [form_of(module) for module in modules]
    if options.get("workspace") is None:
        options["workspace"] = Workspace()
    if "top_k" not in options:
        options["top_k"] = max(map(top_k_of, modules))
    if trainable:
        options["trainable"] = True
    from_meta = all(module.down_proj.is_meta for module in modules)
    fusions = [fusion_of(block, form) if fuse_shared else None for block, form in zip(blocks, forms, strict=True)]
    if trainable and any(fusions):
        warnings.warn(
            "fuse_shared is True, but with trainable the shared experts stay modules of their own", stacklevel=2
        )
        fusions = [None] * len(modules)
    layers = _layers_for(modules, blocks, forms, fusions, group, options)

    ExpertsInterface.register(_IMPLEMENTATION, _forward)
    for block, module, form, fusion, layer in zip(blocks, modules, forms, fusions, layers, strict=True):
        _replace_weights(module, form, layer)
        for wrapper in wrappers_around(block, module):
            take_over(wrapper)
        if llama4.is_llama4_experts(module):
            llama4.route_to_layer(block, module, fuse_router)
            continue
        module.config = copy.copy(module.config)  # other models may share the original
        module.config._experts_implementation_internal = _IMPLEMENTATION
        if fuse_router:
            fuse_router_of(block)
        if fusion:  # after the router, which stays as it is under a replaced `forward`
            drop_shared_expert(block, fusion)
    for part in model.modules():  # transformers would load such a checkpoint with random experts; PEFT saves adapters
        guard_merging(part)
        if hasattr(type(part), "save_pretrained") and not is_from_peft(part) and layers_of(part):
            part.save_pretrained = partial(save_pretrained, part) if trainable else _refuse_to_save  # type: ignore[assignment]
    if trainable and hasattr(model, "base_model_prefix"):
        model.register_load_state_dict_pre_hook(take_plain_names)
    if trainable and from_meta and hasattr(model, "initialize_weights"):
        model.initialize_weights = partial(_initialize_weights, model)  # type: ignore[assignment]
    warn_of_rounded_masters(module.parallel for module in modules if not hasattr(module, "stored"))  # those load later
    return model


def layers_of(model: nn.Module) -> list[Experts]:
    return [module for module in model.modules() if isinstance(module, Experts)]


@contextmanager
def use_layout(model: nn.Module, layout: str) -> Iterator[None]:
    """Inside this block all of the model's `Experts` use `layout`: "masked" for decode steps, on every rank."""
    check_choice("layout", layout, LAYOUTS)
    before = [(layer, layer.layout) for layer in layers_of(model)]
    for layer, _ in before:
        layer.layout = layout
    try:
        yield
    finally:
        for layer, old in before:
            layer.layout = old
