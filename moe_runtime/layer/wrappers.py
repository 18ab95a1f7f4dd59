"""Keeps torch's data-parallel tools, which assume that all ranks hold the same tensors, off experts that are spread.

Such a tool is built around any module that contains a layer, and never asks the layer. So torch's global hooks watch
for it, from the time that the first layer is built on several ranks. No check needs another rank.
"""

import functools
import sys
import weakref
from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from moe_runtime.mlp.torch_guards import not_compiled

_spread: weakref.WeakSet[Any] = weakref.WeakSet()


def is_spread(layer: Any) -> bool:
    return layer in _spread


def is_from_peft(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def guard(layer: Any) -> None:
    """For a new layer, or a copy of one."""
    if layer.group is not None and layer.group.size() > 1:
        _install_hooks()
        _spread.add(layer)


@functools.cache
def _install_hooks() -> None:
    register_module_module_registration_hook(_on_new_child)
    hook: Any = not_compiled(_before_step)
    register_optimizer_step_pre_hook(hook)


def _ranks(group: dist.ProcessGroup | None) -> list[int]:
    return list(range(dist.get_world_size())) if group is None else dist.get_process_group_ranks(group)


def _differing(layer: Any, ranks: Iterable[int]) -> list[int]:
    """Those of the ranks among which the layer's experts are spread, if they are several."""
    try:
        shared = sorted(set(ranks).intersection(_ranks(layer.group)))
    except KeyError:  # the layer has outlived its group
        return []
    return shared if len(shared) > 1 else []


def _owners(ranks: list[int]) -> dict[int, Any]:
    """The layer of each tensor that differs between these ranks, by the tensor's id."""
    layers = [layer for layer in _spread if _differing(layer, ranks)]
    return {id(tensor): layer for layer in layers for tensor in chain(layer.parameters(), layer.buffers())}


def _refusal(tool: str, layer: Any, ranks: Iterable[int], remedy: str) -> ValueError:
    return ValueError(
        f"the ranks {_differing(layer, ranks)} hold different experts, which {tool} would mix up; {remedy}"
    )


def _on_new_child(parent: nn.Module, name: str, child: Any) -> None:
    if isinstance(parent, DistributedDataParallel) and name == "module":
        _keep_from_ddp(parent, child)
    elif name == "base_layer" and is_from_peft(parent) and is_spread(child):
        everyone = _ranks(child.group)
        raise _refusal(
            "a PEFT adapter, being the same on all,", child, everyone, "leave the experts out of its targets"
        )


def _keep_from_ddp(ddp: DistributedDataParallel, model: nn.Module) -> None:
    """DDP takes its module before it sends anything. Frozen experts need only be left alone.

    Those that train are refused, since the loop around a plain DDP would also clip each rank by a norm of its own.
    """
    owners = _owners(ranks := _ranks(ddp.process_group))
    named: Iterable[tuple[str, Tensor]] = chain(
        model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)
    )
    for name, tensor in named:
        if id(tensor) in owners and name not in ddp.parameters_to_ignore:
            if tensor.requires_grad:
                remedy = (
                    f"freeze {name} and the other experts, or train with moe_runtime.data_parallel and "
                    "moe_runtime.clip_grad_norm_. With Trainer or accelerate, call moe_runtime.attach on it first"
                )
                raise _refusal("DistributedDataParallel", owners[id(tensor)], ranks, remedy)
            ddp.parameters_to_ignore.add(name)


def _before_step(optimizer: Any, *_: Any) -> Any:
    """ZeRO updates each parameter on one rank, and sends the result to the others."""
    if any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(optimizer).__mro__):
        owners = _owners(ranks := _ranks(optimizer.process_group))
        for parameter in chain.from_iterable(group["params"] for group in optimizer.param_groups):
            if id(parameter) in owners:
                remedy = "give the experts to an optimiser of their own"
                raise _refusal("ZeroRedundancyOptimizer", owners[id(parameter)], ranks, remedy)


def check_fsdp2(layer: Any, shard: Any) -> None:
    """`shard` is the DTensor that is about to take the place of this rank's experts, and has their shape."""
    if is_spread(layer) and _differing(layer, ranks := shard.device_mesh.mesh.flatten().tolist()):
        remedy = (
            "before its parents, call fully_shard on each Experts with a mesh of ranks that hold the same experts. "
            "With Trainer or accelerate, call moe_runtime.attach on it first"
        )
        raise _refusal("fully_shard", layer, ranks, remedy)


def check_fsdp1(layer: Any) -> None:
    """Its constructor marks each module before it changes any, but its arguments can only be read from its frame."""
    frame = sys._getframe(1) if is_spread(layer) else None
    while frame is not None and frame.f_code.co_qualname != "FullyShardedDataParallel.__init__":
        frame = frame.f_back
    if frame is None:
        return
    group, mesh, sends_buffers = (frame.f_locals[n] for n in ("process_group", "device_mesh", "sync_module_states"))
    groups = group if isinstance(group, tuple) else [group]
    ranks = [rank for each in groups for rank in _ranks(each)] if mesh is None else mesh.mesh.flatten().tolist()
    is_wrapped = getattr(layer, "_is_fsdp_managed_module", False)  # by an inner one, which keeps the parameters
    if (not is_wrapped if layer.trainable else sends_buffers) and _differing(layer, ranks):
        raise _refusal("FullyShardedDataParallel", layer, ranks, "list each Experts in its ignored_modules")
