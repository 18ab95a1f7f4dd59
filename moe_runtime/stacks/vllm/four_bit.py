"""Under the flag, takes the layers whose experts have 4 bits. vLLM's method still creates and loads the weights."""

import copy
import functools
import logging
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.config.quantization import user_activation_override
from vllm.model_executor.custom_op import PluggableLayer, op_registry_oot
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection

from moe_kernels.formats import WEIGHT_FORMATS, group_of, round_up
from moe_kernels.four_bit import INT4_GROUPS, MXFP4_GROUP
from moe_runtime.stacks import switch
from moe_runtime.stacks.four_bit import only_by_flag
from moe_runtime.stacks.vllm import BACKEND, experts, features, layouts, leaving_to_vllm, log_once, support
from moe_runtime.stacks.vllm.four_bit_layouts import Layout, layout_of, prepare


def plug_into(theirs: Any) -> None:
    """For `RoutedExperts` or a model's subclass of it. Another plugin's replacement stays."""
    if theirs.__name__ not in op_registry_oot:
        PluggableLayer.register_oot(_joined(_Layer, theirs), name=theirs.__name__)


@functools.cache
def _joined(ours: Any, theirs: Any) -> Any:
    """Under vLLM's name, by which its loaders and a checkpoint's targets know the class."""
    return type(theirs)(theirs.__name__, (ours, theirs), {"__module__": __name__})


class _Layer:
    moe_config: Any

    def _get_quant_method(self, prefix: str, quant_config: Any, moe_config: Any) -> Any:
        theirs = functools.partial(super()._get_quant_method, prefix, quant_config)  # type: ignore[misc]
        if moe_config.moe_backend != BACKEND or quant_config is None:
            method = theirs(moe_config)
            if moe_config.moe_backend == "auto" and switch.is_on():
                _point_to_the_flag(method)
            return method
        method = self._without_a_backend(theirs)
        if (layout := _inherited_layout(method)) is None:
            return theirs(moe_config)
        if reason := _unsupported(moe_config, method, layout):
            raise ValueError(f"moe-runtime cannot run these experts: {reason}")
        return _Method.take(method, moe_config, layout)

    def _without_a_backend(self, make: Any) -> Any:
        """vLLM's method for this layer. It gets a copy of the layer's settings, since some methods change them."""
        kept, self.moe_config = self.moe_config, copy.copy(self.moe_config)
        try:
            with skip_checkpoint_backend_selection():
                return make(self.moe_config)
        except (ValueError, NotImplementedError):
            # How vLLM says that a method lacks its backend. Any other cause recurs when vLLM makes the method again.
            return None
        finally:
            self.moe_config = kept


def _inherited_layout(method: Any) -> Layout | None:
    return next(filter(None, (layout_of(base.__name__, method) for base in type(method).__mro__)), None)


def _point_to_the_flag(method: Any) -> None:
    with leaving_to_vllm("4-bit experts"):
        if (layout := layout_of(type(method).__name__, method)) and layout.bits == 4:
            reason = only_by_flag(f"--moe-backend {BACKEND}")
            log_once(logging.WARNING, f"moe-runtime leaves the experts to vLLM: {reason}")


def _step(moe: Any, layout: Layout) -> int:
    """gpt-oss's loader deals whole groups to the ranks, so that the last gets fewer. Other loaders cut evenly."""
    return MXFP4_GROUP if layout.kind == "mxfp4" and moe.activation.value == features.INTERLEAVED else 1


def _unsupported(moe: Any, method: Any, layout: Layout) -> str | None:
    if layout_of(name := type(method).__name__, method) is None:
        return f"the model has a method of its own for them, {name}"
    if layout.bits != 4:
        return f"the weights are integers of {layout.bits} bits; they must have 4"
    sizes = moe.hidden_dim, round_up(moe.intermediate_size_per_partition, _step(moe, layout))
    format = layout.format(*sizes)
    group = min(INT4_GROUPS) if layout.kind == "int4" else group_of(format)
    if any(size % group for size in sizes):
        return (
            f"a rank's experts are {sizes[1]} by {sizes[0]}; in {layout.kind} both must be multiples of {group} "
            "(--enable-expert-parallel keeps experts whole)"
        )
    if format not in WEIGHT_FORMATS or (layout.kind != "int4" and layout.group != group):
        return f"the {layout.kind} weights have groups of {layout.group}; they must split into groups of {group}"
    if moe.has_bias and not layout.has_biases:
        return f"the experts have biases, which vLLM's {name} does not load"
    if envs.VLLM_STRICT_QUANT_SCHEME:
        return "it would round the activations to FP8 in blocks of 128, which VLLM_STRICT_QUANT_SCHEME=1 forbids"
    asked, is_set = user_activation_override("moe", get_current_vllm_config())
    if is_set and asked != layouts.TOKEN_BLOCKS:
        return f"--quantization-config asks for activations in {asked or '16 bits'}; ours are FP8 in blocks of 128"
    reason = support.unsupported_in_any_format(moe, _step(moe, layout))
    # The rest does not depend on the format, and vLLM has no key for some of these.
    return reason or experts.unsupported_by_vllm(moe, layouts.BLOCKS, layouts.TOKEN_BLOCKS, moe.activation_format)


class _Method(FusedMoEMethodBase):
    """In front of vLLM's method. It replaces all that depends on the backend."""

    experts_cls = experts.MoeRuntimeExperts
    supports_eplb = True
    is_monolithic = accepts_quantized_input = supports_pre_processed_weights = False
    moe: Any
    moe_kernel: Any
    moe_quant_config: Any
    layout: Layout

    @classmethod
    def take(cls: Any, method: Any, moe: Any, layout: Layout) -> Any:
        method.__class__ = _joined(cls, method.__class__)
        method.moe, method.layout, method.experts_cls = moe, layout, cls.experts_cls
        return method

    def maybe_roundup_sizes(self, hidden_size: int, intermediate_size_per_partition: int, *args: Any) -> Any:
        width = round_up(intermediate_size_per_partition, _step(self.moe, self.layout))
        return FusedMoEMethodBase.maybe_roundup_sizes(self, hidden_size, width, *args)

    def create_weights(self, layer: Any, **options: Any) -> None:
        if self.layout.kind == "int4":  # the scales get this type, and BF16 would round GPTQ's and AWQ's FP16
            options["params_dtype"] = torch.float32
        super().create_weights(layer=layer, **options)
        for name, parameter in layer.named_parameters(recurse=False):
            if name.startswith(("w13_", "w2_")) and "input" not in name:  # no loader writes the padding
                parameter.data.zero_()

    def process_weights_after_loading(self, layer: Any) -> None:
        tensors = prepare(layer, self.layout)
        if self.moe_kernel is None:  # a reload ends in the first load's parameters, which the kernel has
            self.moe_quant_config = tensors
            self.moe_kernel = make_moe_kernel(tensors, self.moe, self.experts_cls, layer._expert_routing_tables())
            self.moe_kernel.fused_experts.process_weights_after_loading(layer)

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        return self.moe_quant_config

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any) -> Any:
        options = layer.activation, layer.global_num_experts, layer.expert_map, layer.apply_router_weight_on_input
        return self.moe_kernel.apply(x, layer.w13_weight, layer.w2_weight, topk_weights, topk_ids, *options, **shared)
