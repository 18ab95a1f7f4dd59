"""Loads a checkpoint straight into a parallelized model."""

import os
from typing import Any

import torch
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from moe_kernels.checks import check_choice
from moe_kernels.formats import WEIGHT_FORMATS
from moe_runtime.layer.sharding import process_group
from moe_runtime.loading.waiting import loading_together
from moe_runtime.models.parallelize import parallelize
from moe_runtime.models.rounded_masters import warn_of_rounded_masters


def _default_device(group: ProcessGroup | None) -> torch.device:
    has_gpu = torch.cuda.is_available() and (group is None or "nccl" in torch.distributed.get_backend_config(group))
    return torch.device("cuda", torch.cuda.current_device()) if has_gpu else torch.device("cpu")


def choose_formats(stored: dict[Any, Any], options: dict[str, Any]) -> None:
    """Tells each experts module the format of its `StoredExperts`, which `parallelize` then builds its layer in."""
    if (wanted := options.get("weight_format")) is not None:
        check_choice("weight_format", wanted, WEIGHT_FORMATS)
    for module, experts in stored.items():
        module.stored_format = experts.choose_format(wanted, bool(options.get("trainable")))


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
    from moe_runtime.loading.hollow import read_hollow

    ranks, name = process_group(group), os.fspath(name_or_folder)
    device = torch.empty(0, device=_default_device(ranks) if device is None else device).device
    if device.type == "meta":
        raise ValueError("device is 'meta'; it must be one that holds data")
    with loading_together(ranks, device), torch.device("cpu"):
        model, stored = read_hollow(name, device, any_task=True)
        model.name_or_path = model.config.name_or_path = name  # PEFT saves it, and TRL finds the tokenizer by it
        choose_formats(stored, options)
        for tensor in (*model.parameters(), *model.buffers()) if device.type == "cpu" else ():
            tensor.data = tensor.data.clone()  # it may lie in the mapped file, and would show a later write to that
    parallelize(model, group, device="meta" if without_experts else device, **options)
    if without_experts:
        _move_dense(model, device)
        return model
    with loading_together(ranks, device), torch.device("cpu"):
        for layer, experts in {module.parallel: experts for module, experts in stored.items()}.items():
            layer._is_hf_initialized = True
            for expert in layer.local_experts:
                layer.load_expert(expert, *experts.read(expert))
        model.to(device)
    warn_of_rounded_masters(module.parallel for module in stored)
    return model
