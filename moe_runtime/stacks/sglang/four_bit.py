"""Takes 4-bit experts in the step after loading, where SGLang would repack them for Marlin or widen them to BF16.

They are laid out once for our kernels, in parameters that replace SGLang's. So SGLang can still move or offload them.
"""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moe_kernels import checks
from moe_kernels.formats import ROW_ALIGNMENT, group_of, round_up
from moe_kernels.four_bit import FourBitWeight, Nvfp4
from moe_runtime.stacks.four_bit import PROJECTIONS
from moe_runtime.stacks.rerouting import Unsupported, unsupported_device
from moe_runtime.stacks.sglang import features, support
from moe_runtime.stacks.sglang.experts import Experts
from moe_runtime.stacks.sglang.four_bit_layouts import Layout, has_layout, layout_of
from moe_runtime.stacks.sglang.weights import FOUR_BIT_NAMES, FourBitStorage

Outcomes = dict[Any, str | None]  # for each layer: why it is SGLang's, or None if it is ours

_RUNNERS = "marlin", "triton", "deep_gemm"
_DTYPES = torch.bfloat16, torch.float16  # GPTQ and AWQ models are mostly in FP16
_NO_UPDATES = "moe-runtime has laid out the 4-bit experts for its kernels, so the weights cannot be updated"
_loads: list[Outcomes | None] = [None]  # the last is of the model being loaded, if the flag asks for its experts


@contextmanager
def taking(is_asked: bool) -> Iterator[Outcomes]:
    """Around the loading of a model."""
    outcomes: Outcomes = {}
    _loads.append(outcomes if is_asked else None)
    try:
        yield outcomes
    finally:
        _loads.pop()


def watch(_: None, layer: Any, *args: Any, **options: Any) -> None:
    """Follows `FusedMoE.__init__`. The layer is judged later, as some models change its options after building it."""
    if (outcomes := _loads[-1]) is not None and has_layout(support.owner_of(layer)):
        method = layer.quant_method
        outcomes[layer] = "SGLang's loader has skipped the step after loading, in which moe-runtime takes 4-bit weights"
        method.process_weights_after_loading = partial(_after_loading, method.process_weights_after_loading, outcomes)


def _after_loading(theirs: Any, outcomes: Outcomes, layer: Any) -> None:
    if outcomes[layer] and _loads[-1] is outcomes:
        outcomes[layer] = _take(layer)
    if outcomes[layer]:
        theirs(layer)


def _take(layer: Any) -> str | None:
    """Or changes nothing, and says why."""
    try:
        layout = _checked_layout(layer)
    except Unsupported as reason:
        return str(reason)
    except AttributeError as lack:
        return f"this release differs from what moe-runtime reads: {lack}"
    first, second = (_lay_out(layer, layout, projection) for projection in PROJECTIONS)
    config = layer.moe_runner_config
    experts = Experts(features.activation_for(config), FourBitStorage(*first, second[1], layer.with_bias))
    # As Marlin does, which these models are written for, we leave the input alone.
    factor = None if layer.should_fuse_routed_scaling_factor_in_topk else config.routed_scaling_factor
    config = dataclasses.replace(config, inplace=False, routed_scaling_factor=factor)
    layer.quant_method.apply = lambda layer, dispatch_output: experts(dispatch_output, None, config)
    layer._derived_weight_cache_error = _NO_UPDATES  # SGLang then refuses an update before it writes anything
    return None


def _checked_layout(layer: Any) -> Layout:
    if (name := type(layer).__name__) not in ("FusedMoE", "DeepEPMoE"):
        raise Unsupported(f"the layer is a {name}, which may read its weights itself")
    if hasattr(layer, "inference_moe_w13_interleaved"):
        raise Unsupported("the model, as Inkling does, packs its router's ids and weights into one tensor")
    if reason := support.unsupported_apart_from_weights(layer, _RUNNERS, _DTYPES):
        raise Unsupported(reason)
    if layer.with_bias and layer.moe_runner_config.apply_router_weight_on_input:
        raise Unsupported("the experts have biases, and weights on their input")
    if layer.with_bias and not hasattr(layer, "w2_weight_bias"):
        raise Unsupported("the experts have biases, which SGLang does not load for this format")
    layout = layout_of(layer, support.owner_of(layer))
    for projection in PROJECTIONS:
        try:
            weight = _matrix(layer, layout, projection, 0)
            checks.check_weight(projection, weight, _shape(layer, layout, projection))
        except (TypeError, ValueError) as misfit:
            raise Unsupported(str(misfit)) from misfit
    if reason := unsupported_device(weight.device):
        raise Unsupported(reason)
    return layout


def _shape(layer: Any, layout: Layout, projection: str) -> tuple[int, int]:
    if projection == "w2":
        return layer.hidden_size, layout.width
    return (1 + layer.moe_runner_config.is_gated) * layout.width, layer.hidden_size


def _rows(layer: Any, layout: Layout, projection: str, tensor: Tensor) -> Tensor:
    """Of one expert: without padding, and the gate's first."""
    rows, _ = _shape(layer, layout, projection)
    if projection == "w2" or not layer.moe_runner_config.is_gated:
        return tensor[:rows]
    halves = (tensor[::2], tensor[1::2]) if layout.interleaved else tensor.chunk(2)
    return torch.cat([half[: layout.width] for half in halves])


def _matrix(layer: Any, layout: Layout, projection: str, expert: int) -> FourBitWeight:
    stored = layout.read(lambda name: getattr(layer, f"{projection}_{name}").data[expert])
    _, depth = _shape(layer, layout, projection)
    columns = depth // 2, *[depth // group_of(stored.format)] * (len(stored) - 1)
    tensors: list[Any] = [
        None if tensor is None else _rows(layer, layout, projection, tensor[:, :count])
        for tensor, count in zip(stored, columns, strict=True)
    ]
    return type(stored)(*tensors)


def _named(weight: FourBitWeight) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in zip(FOUR_BIT_NAMES, weight, strict=False) if tensor is not None}


def _lay_out(layer: Any, layout: Layout, projection: str) -> tuple[type[FourBitWeight], tuple[int, ...]]:
    """Replaces a projection's parameters. Gives the weight's type, and the columns that each of its tensors fills."""
    experts, first = layer.num_local_experts, _matrix(layer, layout, projection, 0)
    filled, new = _named(first), {}
    for name, tensor in filled.items():
        # The kernels read rows in place if they start on 16 bytes. NVFP4's one factor for each row needs no padding.
        step = 1 if isinstance(first, Nvfp4) and tensor is first.row_scales else ROW_ALIGNMENT // tensor.itemsize
        new[name] = tensor.new_zeros(experts, len(tensor), round_up(tensor.shape[1], step))
    for expert in range(experts):  # one at a time, since unpacking widens the values
        for name, tensor in _named(_matrix(layer, layout, projection, expert)).items():
            new[name][expert, :, : tensor.shape[1]] = tensor
    if layer.with_bias:
        biases = getattr(layer, f"{projection}_weight_bias").data.T
        new["weight_bias"] = _rows(layer, layout, projection, biases).T.float().contiguous()
    _replace_parameters(layer, projection, new)
    return type(first), tuple(tensor.shape[1] for tensor in filled.values())


def _replace_parameters(layer: Any, projection: str, new: dict[str, Tensor]) -> None:
    for name, parameter in list(layer.named_parameters(recurse=False)):
        if name.startswith(f"{projection}_"):
            parameter.data = parameter.new_empty(0)  # some models keep a dictionary of the parameters that they load
            delattr(layer, name)
    for name, tensor in new.items():
        setattr(layer, f"{projection}_{name}", torch.nn.Parameter(tensor, requires_grad=False))
