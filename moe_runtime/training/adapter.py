"""`--lora`: PEFT's LoRA on attention and on the routed experts."""

import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from moe_runtime.models.model_experts import form_of, is_experts_module
from moe_runtime.training.settings import Settings


def check_installed() -> None:
    if importlib.util.find_spec("peft") is None:
        raise ValueError("--lora needs PEFT; install it with pip install peft")


def add_to(model: Any, settings: Settings) -> Any:
    """Changes the model in place, and freezes all else. Returns PEFT's wrapper around it."""
    from peft import LoraConfig, get_peft_model

    modules, parameters = [], []
    for name, module in model.named_modules():
        parent = name.rpartition(".")[0].rpartition(".")[2]
        if is_experts_module(module) and settings.trains(name):
            parameters += [f"{name}.{weight}" for weight in form_of(module).parameters[:2]]
        elif type(module) is nn.Linear and parent in ("self_attn", "attention") and settings.trains(name):
            modules.append(name)
    rank, alpha = settings.lora_rank, settings.lora_alpha
    config = LoraConfig(r=rank, lora_alpha=alpha, target_modules=modules, target_parameters=parameters)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(settings.seed)  # the same on all ranks
        return get_peft_model(model, config)


def export(
    model: Any, settings: Settings, load: Callable[[dict[str, Tensor]], None], folder: Path
) -> Callable[[dict[str, Tensor]], None]:
    """Writes the trained adapter, and merges it into `model`, whose experts are on the meta device.

    Returns a function that adds it to the experts' weights among some of the model's tensors.
    """
    from moe_runtime.models.lora import factors_of

    names = {module: name for name, module in model.named_modules()}
    for module in filter(is_experts_module, names):  # PEFT would put the adapter on the meta device too
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(torch.zeros((), dtype=weight.dtype).expand(weight.shape)))
    wrapper = add_to(model, settings)
    load({f"weights/{name}": weight.detach() for name, weight in model.named_parameters() if weight.requires_grad})
    wrapper.save_pretrained(folder, save_embedding_layers=False)
    on_experts = {}
    for module in model.modules():
        if hasattr(module, "parameter_name"):
            on_experts[f"{names[module.get_base_layer()]}.{module.parameter_name}"] = module
        elif hasattr(module, "lora_A"):
            module.merge()
    wrapper.unload()

    @torch.no_grad()
    def add(named: dict[str, Tensor]) -> None:
        for name in on_experts.keys() & named.keys():
            for weight, a, b in zip(named[name], *factors_of(on_experts[name], "default", slice(None)), strict=True):
                weight += b @ a

    return add
