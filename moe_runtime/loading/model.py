"""Loads a checkpoint straight into a parallelized model."""

import os
from collections.abc import Container
from pathlib import Path
from typing import Any

import torch
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from moe_kernels.checks import check_choice
from moe_kernels.formats import WEIGHT_FORMATS
from moe_runtime.layer.sharding import process_group
from moe_runtime.loading.waiting import loading_together
from moe_runtime.models.parallelize import experts_modules, parallelize


def _default_device(group: ProcessGroup | None) -> torch.device:
    has_gpu = torch.cuda.is_available() and (group is None or "nccl" in torch.distributed.get_backend_config(group))
    return torch.device("cuda", torch.cuda.current_device()) if has_gpu else torch.device("cpu")


def _owners(model: Any, sources: Container[str]) -> dict[Any, str]:
    """The experts modules and their names. Those with tied weights share a layer, so only a stored one is listed."""
    names = {module: name for name, module in model.named_modules()}
    owners: dict[int, Any] = {}
    for module in experts_modules(model):
        if id(module.down_proj) not in owners or f"{names[module]}.down_proj" in sources:
            owners[id(module.down_proj)] = module
    return {module: names[module] for module in owners.values()}


def _choose_formats(model: Any, stored: dict[Any, Any], options: dict[str, Any]) -> None:
    """Tells each experts module the format of its `StoredExperts`, which `parallelize` then builds its layer in."""
    if (wanted := options.get("weight_format")) is not None:
        check_choice("weight_format", wanted, WEIGHT_FORMATS)
    trainable = bool(options.get("trainable"))
    formats = {id(module.down_proj): experts.choose_format(wanted, trainable) for module, experts in stored.items()}
    for module in experts_modules(model):
        module.stored_format = formats[id(module.down_proj)]


def _opened(name: str) -> tuple[Path, Any, Any, Any]:
    """Its folder, its catalog, the sources of each tensor, and the model without weights."""
    from moe_runtime.loading.catalog import Catalog
    from moe_runtime.loading.checkpoint import find_model
    from moe_runtime.loading.config import meta_model, read_config
    from moe_runtime.loading.shards import Shards
    from moe_runtime.models.names import sources_of

    folder, is_local = find_model(name)
    config, quantization = read_config(folder, hub_name := None if is_local else name)
    catalog, probe = Catalog(Shards(folder, hub_name), quantization), meta_model(config, any_task=True)
    return folder, catalog, sources_of(catalog, probe), probe


def stored_experts(name: str, device: torch.device) -> list[Any]:
    """The `StoredExperts` of each of a checkpoint's layers."""
    from moe_runtime.loading.experts import StoredExperts

    _, catalog, sources, probe = _opened(name)
    return [StoredExperts(catalog, sources, path, module, device) for module, path in _owners(probe, sources).items()]


def _move_dense(model: Any, device: torch.device) -> None:
    """All but the layers of experts, which stay on the meta device."""
    model._apply(lambda tensor: tensor if tensor.is_meta else tensor.to(device))


def load_model(
    name_or_folder: str | os.PathLike[str],
    group: ProcessGroup | DeviceMesh | None = None,
    *,
    device: torch.device | str | None = None,
    without_experts: bool = False,
    **options: Any,
) -> Any:
    """A parallelized transformers model from safetensors files. Of the experts, each rank reads only its own.

    Float experts are quantised to FP8 one by one. Those in 4 bits, or in FP8 with a scale for each 128x128 block or
    each row, keep their bits unless `weight_format` asks for another. `device` is by default the current GPU, unless
    there is none or the group is gloo's. `options` are those of `parallelize`.

    `without_experts` reads and allocates none, for a rank that gets them from `regroup`.
    """
    from transformers import GenerationConfig

    from moe_runtime.loading.dense import load_dense
    from moe_runtime.loading.experts import StoredExperts

    ranks, name = process_group(group), os.fspath(name_or_folder)
    device = torch.empty(0, device=_default_device(ranks) if device is None else device).device
    if device.type == "meta":
        raise ValueError("device is 'meta'; it must be one that holds data")
    with loading_together(ranks, device), torch.device("cpu"):
        folder, catalog, sources, probe = _opened(name)
        model = load_dense(catalog, sources, probe)
        stored = {m: StoredExperts(catalog, sources, name, m, device) for m, name in _owners(model, sources).items()}
        next(iter(stored.values())).check_sizes()  # of one layer, so that it costs at most one more download
        _choose_formats(model, stored, options)
        if Path(folder, "generation_config.json").is_file():
            model.generation_config = GenerationConfig.from_pretrained(folder)
        for tensor in (*model.parameters(), *model.buffers()) if device.type == "cpu" else ():
            tensor.data = tensor.data.clone()  # it may lie in the mapped file, and would show a later write to that
    parallelize(model, group, device="meta" if without_experts else device, **options)
    if without_experts:
        _move_dense(model, device)
        return model
    with loading_together(ranks, device), torch.device("cpu"):
        for module, experts in stored.items():
            module.parallel._is_hf_initialized = True
            for expert in module.parallel.local_experts:
                module.parallel.load_expert(expert, *experts.read(expert))
        model.to(device)
    return model
