"""PEFT's wrapper around an experts module that has a layer. Only a process that uses PEFT imports this."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners.lora import layer as peft_layer
from peft.tuners.tuners_utils import check_adapters_to_merge
from torch import Tensor

from moe_runtime.layer.masters import is_dtensor
from moe_runtime.layer.merging import add_to_experts
from moe_runtime.mlp.compute import Factors
from moe_runtime.models.model_experts import gate_first


def factors_of(wrapper: Any, adapter: str, experts: slice | list[int]) -> Factors:
    """Whose product PEFT adds to these experts' weights, in the layout of transformers' module."""
    weights, count = [wrapper.lora_A[adapter].weight, wrapper.lora_B[adapter].weight], wrapper.num_experts
    a, b = (weight.full_tensor() if is_dtensor(weight) else weight for weight in weights)
    a, b = a.unflatten(0, (count, -1))[experts], b.unflatten(1, (-1, count)).permute(2, 0, 1)[experts]
    b = b * wrapper.scaling[adapter]
    return Factors(a, b) if getattr(wrapper, "_did_swap_in_out_features", False) else Factors(b.mT, a.mT)


class ParamWrapper(peft_layer.ParamWrapper):
    """PEFT knows its wrappers by this name. The adapter's parameters are PEFT's own, with all experts on each rank."""

    def _module(self) -> Any:
        return self.get_base_layer()

    def get_param(self) -> Tensor:
        return self._module().former_weights.stand_in(self.parameter_name)

    def _factors(self, adapter: str) -> tuple[str, Factors]:
        """The layer's name for the weight, and what the adapter adds to that of this rank's experts."""
        module = self._module()
        form, experts = module.former_weights.form, module.parallel.local_experts
        is_range = bool(experts) and experts == list(range(experts[0], experts[-1] + 1))
        own = slice(experts[0], experts[-1] + 1) if is_range else experts  # a list would be copied to the device
        (a, b), name = factors_of(self, adapter, own), form.masters[self.parameter_name]
        a, b = (b.mT, a.mT) if form.transposed else (a, b)
        return name, Factors(a, gate_first(b, -2) if form.interleaved and name == "gate_up" else b)

    @contextmanager
    def _activate_lora(self, active_adapters: list[str]) -> Iterator[None]:
        layer = self._module().parallel
        before = layer._adapters
        layer._adapters = (*before, *(self._factors(name) for name in active_adapters if name in self.lora_A))
        try:
            yield
        finally:
            layer._adapters = before

    @torch.no_grad()
    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        for adapter in filter(self.lora_A.__contains__, check_adapters_to_merge(self, adapter_names)):
            name, factors = self._factors(adapter)
            if safe_merge and not all(factor.isfinite().all() for factor in factors):
                raise ValueError(f"the adapter {adapter} has values that are not finite, so it was not merged")
            add_to_experts(self._module().parallel, name, factors)
            self.merged_adapters.append(adapter)

    @torch.no_grad()
    def unmerge(self) -> None:
        layer = self._module().parallel
        if self.merged and not layer.trainable:
            raise ValueError("an adapter that was merged into FP8 experts cannot be taken out; load the model again")
        while self.merged_adapters:
            name, (a, b) = self._factors(self.merged_adapters.pop())
            add_to_experts(layer, name, Factors(a, -b))
