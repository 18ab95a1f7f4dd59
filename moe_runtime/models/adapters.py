"""Lets PEFT find the experts' weights that `parallelize` has replaced, and hands its wrappers over to the layer."""

import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from moe_runtime.layer.experts import Experts
from moe_runtime.layer.merging import check_mergeable
from moe_runtime.layer.wrappers import is_from_peft
from moe_runtime.models.model_experts import Form, form_of


def wrappers_around(model: nn.Module, module: nn.Module) -> list[Any]:
    """PEFT's, the outermost first. It has one for each parameter that it adapts."""
    wrappers = (each for each in model.modules() if is_from_peft(each) and "base_layer" in each._modules)
    return [wrapper for wrapper in wrappers if wrapper.get_base_layer() is module]  # type: ignore[operator]


def check_wrapper(wrapper: Any, module: Any) -> None:
    name = getattr(wrapper, "parameter_name", None)
    if type(wrapper).__name__ != "ParamWrapper" or name not in form_of(module).parameters[:2]:
        raise ValueError(
            f"PEFT's {type(wrapper).__name__} adapts {name or 'the whole'} of {type(module).__name__}; of parallelized "
            f"experts, only {' and '.join(form_of(module).parameters[:2])} take adapters, and only LoRA"
        )


def take_over(wrapper: Any) -> None:
    from moe_runtime.models.lora import ParamWrapper

    wrapper.__class__ = ParamWrapper


def _on_new_child(parent: Any, name: str, child: Any) -> None:
    if name == "base_layer" and is_from_peft(parent):
        module = child.get_base_layer() if is_from_peft(child) and hasattr(child, "get_base_layer") else child
        if hasattr(module, "former_weights"):
            check_wrapper(parent, module)
            take_over(parent)


@functools.cache
def _watch_for_adapters() -> None:
    register_module_module_registration_hook(_on_new_child)


def _check_merge(tuner: Any) -> None:
    for module in tuner.modules():
        if is_from_peft(module) and hasattr(base := module._modules.get("base_layer"), "former_weights"):
            check_mergeable(base.parallel)
    type(tuner)._check_merge_allowed(tuner)


def guard_merging(tuner: Any) -> None:
    """PEFT merges module by module, so a refusal has to come before the first."""
    if hasattr(type(tuner), "_check_merge_allowed"):
        tuner._check_merge_allowed = functools.partial(_check_merge, tuner)


def _is_peft(frame: Any) -> bool:
    return frame.f_globals.get("__name__", "").startswith("peft.")


class FormerWeights:
    """Answers for a module. Holding that would form a cycle, and its weights would last until a collection.

    PEFT drops a target that matches nothing, so it has to go on finding the weights. No other caller sees them, as
    FSDP would take them for real.
    """

    def __init__(self, module: Any, form: Form) -> None:
        self.form, self._parameters, self._modules = form, module._parameters, module._modules
        self.shapes = {name: getattr(module, name).shape for name in form.parameters}
        self._dtypes = {name: getattr(module, name).dtype for name in form.parameters}

    def stand_in(self, name: str) -> nn.Parameter:
        """It has the weight's shape, type and device, and one element of memory."""
        element = torch.zeros((), dtype=self._dtypes[name], device=self._modules["parallel"]._store.device)
        return nn.Parameter(element.expand(self.shapes[name]), requires_grad=False)

    def _view(self, with_former: bool) -> nn.Module:
        view = nn.Module()
        view._parameters, view._modules = dict(self._parameters), self._modules
        view._parameters |= {name: self.stand_in(name) for name in self.shapes if with_former}
        return view

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        if looks_for_targets := not recurse and _is_peft(sys._getframe(1)):
            _watch_for_adapters()
            guard_merging(sys._getframe(1).f_locals.get("self"))
        return self._view(looks_for_targets).named_parameters(prefix, recurse, remove_duplicate)

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        """PEFT takes the device from the first, and a quantised layer has none."""
        return self._view(_is_peft(sys._getframe(1))).parameters(recurse)


def keep_names_for_peft(module: Any, form: Form) -> None:
    """Before the module's weights are removed."""
    former = module.former_weights = FormerWeights(module, form)
    module.named_parameters, module.parameters = former.named_parameters, former.parameters


def entries_of(model: nn.Module) -> dict[Any, nn.Module]:
    """For each layer, the module to call with tokens, ids and weights so that its adapters apply."""
    entries: dict[Any, nn.Module] = {}
    for module in model.modules():  # the outermost comes first
        base: Any = module.get_base_layer() if "base_layer" in module._modules else module  # type: ignore[operator]
        if isinstance(base, Experts) or hasattr(base, "former_weights"):
            entries.setdefault(base if isinstance(base, Experts) else base.parallel, module)
    return entries
