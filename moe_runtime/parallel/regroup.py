"""Moves a live model to another group of ranks, as after one is lost or when one joins."""

import functools
import os
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from moe_dispatch.choice import Wanted
from moe_dispatch.communicator import Communicator, together
from moe_kernels.checks import check_flag, check_size
from moe_runtime.layer.experts import Experts
from moe_runtime.layer.masters import is_dtensor
from moe_runtime.layer.optimizer_state import Description, describe
from moe_runtime.layer.regrouping import held_experts, regroup_layer
from moe_runtime.models.parallelize import layers_of


def _check(layers: list[Experts], ranks: int, spare_slots: int, joining: bool, optimizers: Any) -> None:
    check_size("spare_slots", spare_slots, least=0)
    check_flag("joining", joining)
    if optimizers is not None and not (
        isinstance(optimizers, list | tuple) and all(isinstance(each, Optimizer) for each in optimizers)
    ):
        raise TypeError(f"optimizers has type {type(optimizers).__name__}; it must be a list of torch optimisers")
    for layer in layers:
        if layer.trainable and optimizers is None:
            raise ValueError("optimizers is None; trainable layers get new parameters, so it must list all, or be []")
        if any(map(is_dtensor, layer.parameters())):
            raise ValueError("the experts are DTensors, of a mesh or of FSDP; only those on a plain group can regroup")
        if spare_slots > (most := 0 if layer.trainable else layer._config.num_experts * (ranks - 1)):
            raise ValueError(f"spare_slots is {spare_slots}; for these layers and {ranks} ranks it may be {most}")


def _check_lost(layers: list[Experts], held: list[Any], checkpoint: object) -> None:
    """`held` has each rank's experts in each layer."""
    for rank, theirs in enumerate(held):
        if len(theirs) != len(layers):
            raise ValueError(f"the model has {len(layers)} layers of experts, and {len(theirs)} on rank {rank}")
    for number, layer in enumerate(layers):
        present = set(chain.from_iterable(theirs[number] for theirs in held))
        if not present.issuperset(layer._store.shared):
            raise ValueError(f"no rank holds layer {number}'s shared expert; one that is not joining must")
        if checkpoint is None and (lost := sorted(set(range(layer._config.num_experts)) - present)):
            raise ValueError(f"no rank holds layer {number}'s experts {lost}; pass a checkpoint to read them from")


def _common_states(held: list[Any], described: list[Any]) -> list[Description]:
    """For each layer, the optimisers' state on the ranks that hold any of its experts. Counters are the first's."""
    common = []
    for number, own in enumerate(described[0]):
        found = [theirs[number] for theirs, experts in zip(described, held, strict=True) if experts[number]]
        if any(list(map(set, other)) != list(map(set, found[0])) for other in found):
            raise ValueError(f"the ranks' optimisers have different kinds of state for layer {number}")
        common.append(found[0] if found else own)
    return common


def regroup(
    model: nn.Module,
    group: ProcessGroup | None,
    checkpoint: str | os.PathLike[str] | None = None,
    *,
    spare_slots: int = 0,
    joining: bool = False,
    optimizers: Sequence[Optimizer] | None = None,
    dispatcher: Wanted | None = None,
) -> None:
    """Spreads the model's experts evenly over `group`, whose ranks all call it. It never uses the old group.

    A rank keeps the experts that it holds where it can, and gets others from a rank that holds them, or else from
    the checkpoint. If it fails half-way, it can be called again. Captured graphs are invalid afterwards.

    Args:
        model: A parallelized model, an `Experts`, or a module that has some.
        group: The new group. None is this rank alone.
        checkpoint: A name or folder for `load_model`. It is read only for experts that no rank holds.
        spare_slots: The number of replicas in each layer, on all ranks together.
        joining: This rank is new, and any experts that it holds do not count.
        optimizers: Those of trainable layers. They get the layers' new parameters, and their state moves with the
            experts. That of an expert from the checkpoint starts at zero.
        dispatcher: By default each layer's own.
    """
    if not (layers := layers_of(model)):
        raise ValueError(f"model is a {type(model).__name__} without Experts; it must be parallelized")
    if not isinstance(group, ProcessGroup | None):
        raise TypeError(f"group is {group!r}; it must be a torch.distributed group that holds this rank, or None")
    devices = chain((layer._store.device for layer in layers), (tensor.device for tensor in model.parameters()))
    if (device := next((device for device in devices if device.type != "meta"), None)) is None:
        raise ValueError("the model is on the meta device; some part of it must be where the experts should go")
    communicator = None if group is None else Communicator(group, layers[0]._sharding._timeout)
    with together(communicator, device, "regroup"):
        _check(layers, 1 if group is None else group.size(), spare_slots, joining, optimizers)
        own = (
            [[] if joining else held_experts(layer) for layer in layers],
            [describe(layer, optimizers or ()) for layer in layers],
        )
    held, described = map(list, zip(*communicator.gather_long(own, device) if communicator else [own], strict=True))
    with together(communicator, device, "regroup"):
        _check_lost(layers, held, checkpoint)
        states = _common_states(held, described)

    @functools.cache
    def stored() -> list[Any]:
        from moe_runtime.loading.hollow import stored_experts  # it imports transformers

        if len(found := stored_experts(os.fspath(checkpoint or ""), device)) != len(layers):
            raise ValueError(f"checkpoint has {len(found)} layers of experts; it must have the model's {len(layers)}")
        for experts, layer in zip(found, layers, strict=True):
            experts.choose_format(None if layer.trainable else layer.weight_format, layer.trainable)
        return found

    def read(number: int, expert: int) -> tuple[Any, ...]:
        with torch.device("cpu"):
            return stored()[number].read(expert)

    for number, layer in enumerate(layers):
        wanted, each = dispatcher or layer._sharding._wanted, [theirs[number] for theirs in held]
        reader = functools.partial(read, number)
        regroup_layer(layer, group, each, spare_slots, wanted, reader, device, optimizers or (), states[number])
    for layer in layers:
        layer.warmup()
