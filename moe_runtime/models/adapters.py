"""Keeps PEFT from passing over a model's experts in silence. Adapters on them are refused, in either order."""

import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from moe_runtime.layer.experts import Experts
from moe_runtime.layer.wrappers import is_from_peft


def check_not_adapted(module: nn.Module, parent: nn.Module) -> None:
    if is_from_peft(parent):
        raise ValueError(
            f"PEFT has put a {type(parent).__name__} around {type(module).__name__}, which parallelize cannot keep; "
            "call merge_and_unload() first, or leave the experts out of the adapter's targets"
        )


def _refuse_adapter(parent: nn.Module, name: str, child: Any) -> None:
    if name == "base_layer" and is_from_peft(parent) and isinstance(getattr(child, "parallel", None), Experts):
        raise ValueError(
            f"the adapter's targets include the weights of {type(child).__name__}, which parallelize has replaced; "
            "name only other modules in target_modules and target_parameters, or train with trainable=True"
        )


@functools.cache
def _watch_for_adapters() -> None:
    register_module_module_registration_hook(_refuse_adapter)


class _Names:
    """Answers for a module. Holding that would form a cycle, and its weights would last until a collection."""

    def __init__(self, module: nn.Module, gone: tuple[str, ...]) -> None:
        self._shapes = {name: getattr(module, name).shape for name in gone}
        self._parameters, self._modules = module._parameters, module._modules

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        stand_in = nn.Module()
        stand_in._parameters, stand_in._modules = dict(self._parameters), self._modules
        if not recurse and sys._getframe(1).f_globals.get("__name__", "").startswith("peft."):
            _watch_for_adapters()
            for name, shape in self._shapes.items():
                stand_in._parameters[name] = nn.Parameter(torch.empty(shape, device="meta"), requires_grad=False)
        return stand_in.named_parameters(prefix, recurse, remove_duplicate)


def keep_names_for_peft(module: Any, names: tuple[str, ...]) -> None:
    """Before these parameters are removed. PEFT drops a target that matches nothing, so it has to go on finding them.

    Its own rules then decide whether they are targets. No other caller sees them, as FSDP would take them for real.
    """
    module.named_parameters = _Names(module, names).named_parameters
