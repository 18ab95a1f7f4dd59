"""`save_model`, and the `save_pretrained` that a trainable parallelized model has."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

from moe_dispatch.ep_group import EPGroup
from moe_kernels.checks import check_choice, check_seconds
from moe_runtime.layer.masters import is_dtensor
from moe_runtime.layer.sharding import process_group
from moe_runtime.layer.wrappers import is_spread
from moe_runtime.models.plain import parallel_modules
from moe_runtime.models.saving.gather import Save

_TIMEOUT = 300.0
_ARRIVALS = "moe_runtime/save"  # a counter in the group's store
# Arguments of transformers' `save_pretrained` that would ask for other files than ours, with their defaults.
_REFUSED = {"push_to_hub": False, "variant": None, "save_original_format": True, "distributed_checkpoint": False}


def unwrapped(model: Any) -> Any:
    while isinstance(model, DistributedDataParallel) or hasattr(model, "_orig_mod"):
        model = model.module if isinstance(model, DistributedDataParallel) else model._orig_mod
    return model


def _meet(ranks: ProcessGroup, timeout: float) -> None:
    """Scripts often save on rank 0 alone. A collective would then meet whichever one the other ranks are in."""
    store, size, end = ranks.get_group_store(), ranks.size(), time.monotonic() + timeout
    everyone = -(-store.add(_ARRIVALS, 1) // size) * size
    while store.add(_ARRIVALS, 0) < everyone:
        if time.monotonic() > end:
            store.add(_ARRIVALS, -1)
            raise RuntimeError(
                f"not all {size} ranks began to save within {timeout:g} s, and each has only a part of the model; "
                "save on every rank, and with Trainer call moe_runtime.attach(trainer) first"
            )
        time.sleep(0.01)


@torch.no_grad()
def _save(
    model: Any, folder: Any, ranks: ProcessGroup | None, timeout: float, as_fp8: bool = False, state: Any = None
) -> None:
    path, communicator = Path(folder), None
    if ranks is not None:
        _meet(ranks, timeout)
        communicator = EPGroup.of(ranks, timeout).communicator
    for module in model.modules():
        if hasattr(module, "reshard"):  # after a forward pass FSDP2 may show its copies, in a narrower type
            module.reshard()
    Save(communicator, model, as_fp8, state).run(path)


def save_model(
    model: nn.Module,
    folder: str | os.PathLike[str],
    group: ProcessGroup | DeviceMesh | None = None,
    *,
    weight_format: str | None = None,
    timeout: float = _TIMEOUT,
) -> None:
    """Writes a parallelized model as an ordinary transformers checkpoint. All ranks of `group` call it.

    Args:
        model: From `parallelize` or `load_model`. It may be under DDP, FSDP2 or `torch.compile`.
        folder: Rank 0 of `group` writes it. A checkpoint that is there stays until the new one has been written.
        group: All ranks that hold the model together. By default the default group, if there is one.
        weight_format: Of the experts. None is the master weights' type, and "fp8" has a scale for each 128x128 block.
        timeout: Seconds to wait for the other ranks. Writing one decoder layer has to take less.
    """
    check_choice("weight_format", weight_format, (None, "fp8"))
    check_seconds("timeout", timeout)
    if not isinstance(inner := unwrapped(model), nn.Module) or not hasattr(type(inner), "save_pretrained"):
        raise TypeError(f"model has type {type(inner).__name__}; it must be a transformers model")
    _save(inner, folder, process_group(group) or dist.group.WORLD, timeout, weight_format == "fp8")


def _has_all_experts(model: nn.Module, state: Mapping[str, Tensor]) -> bool:
    stacks = [tensor for name, tensor in state.items() if name.endswith(".parallel.down")]
    layers = [module.parallel for module in parallel_modules(model).values()]
    pairs = zip(stacks, layers, strict=False)
    return all(len(stack) == layer._config.num_experts for stack, layer in pairs)


def save_pretrained(
    model: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: Mapping[str, Tensor] | None = None,
    **options: Any,
) -> None:
    """A rank that has the whole model saves it alone, as in transformers. Otherwise all ranks call it."""
    if getattr(model, "_hf_peft_config_loaded", False):  # then only the adapters are saved
        return type(model).save_pretrained(model, save_directory, is_main_process, state_dict, **options)
    for name, default in _REFUSED.items():
        if options.get(name, default) != default:
            raise ValueError(f"{name} is {options[name]!r}; for a parallelized model it must be {default!r}")
    if state_dict is None:
        is_whole = not any(map(is_spread, model.modules())) and not any(map(is_dtensor, model.parameters()))
    else:  # that of FSDP2 is whole on one rank, and empty on the others
        is_whole = _has_all_experts(model, state_dict)
    if not is_whole:
        _save(model, save_directory, dist.group.WORLD, _TIMEOUT, state=state_dict)
    elif is_main_process and state_dict != {} and not (dist.is_initialized() and dist.get_rank()):
        _save(model, save_directory, None, _TIMEOUT, state=state_dict)
    return None
