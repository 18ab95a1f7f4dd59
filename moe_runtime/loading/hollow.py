"""Reads all of a model but its experts' weights, which its caller then reads one expert at a time."""

from collections.abc import Container
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from moe_runtime.loading.catalog import Catalog
from moe_runtime.loading.checkpoint import find_model
from moe_runtime.loading.config import meta_model, read_config
from moe_runtime.loading.dense import load_dense
from moe_runtime.loading.experts import StoredExperts
from moe_runtime.loading.shards import Shards
from moe_runtime.models.names import sources_of
from moe_runtime.models.parallelize import experts_modules


def _owners(model: Any, sources: Container[str]) -> dict[int, tuple[Any, str]]:
    """By the id of a module's `down_proj`: that one of the modules tied to it which is stored, and its name."""
    names = {module: name for name, module in model.named_modules()}
    owners: dict[int, Any] = {}
    for module in experts_modules(model):
        if id(module.down_proj) not in owners or f"{names[module]}.down_proj" in sources:
            owners[id(module.down_proj)] = module, names[module]
    return owners


def _opened(name: str, any_task: bool) -> tuple[Path, Catalog, Any, Any]:
    """Its folder, its catalog, the sources of each tensor, and the model without weights."""
    folder, is_local = find_model(name)
    config, quantization = read_config(folder, hub_name := None if is_local else name)
    catalog, probe = Catalog(Shards(folder, hub_name), quantization), meta_model(config, any_task)
    return folder, catalog, sources_of(catalog, probe), probe


def _readers(model: Any, catalog: Catalog, sources: Any, device: torch.device) -> dict[int, StoredExperts]:
    owners = _owners(model, sources).items()
    return {key: StoredExperts(catalog, sources, name, module, device) for key, (module, name) in owners}


def stored_experts(name: str, device: torch.device) -> list[StoredExperts]:
    """Those of each of a checkpoint's layers."""
    _, catalog, sources, probe = _opened(name, any_task=True)
    return list(_readers(probe, catalog, sources, device).values())


def read_hollow(name: str, device: torch.device, any_task: bool) -> tuple[Any, dict[Any, StoredExperts]]:
    """A model on the CPU with its experts on the meta device, and for each experts module what reads to `device`."""
    folder, catalog, sources, probe = _opened(name, any_task)
    readers = _readers(model := load_dense(catalog, sources, probe), catalog, sources, device)
    next(iter(readers.values())).check_sizes()  # of one layer, so that it costs at most one more download
    if (folder / "generation_config.json").is_file():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    return model, {module: readers[id(module.down_proj)] for module in experts_modules(model)}


def read_model(folder: str) -> Any:
    """For training and its export. Each experts module has its `StoredExperts` as the attribute `stored`."""
    model, stored = read_hollow(folder, torch.device("cpu"), any_task=False)
    for module, experts in stored.items():
        module.stored = experts
    return model
