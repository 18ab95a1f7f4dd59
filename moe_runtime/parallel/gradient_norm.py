"""The norm of a whole model's gradient, whose parts lie on different ranks."""

import math
from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from moe_runtime.layer.experts import Experts
from moe_runtime.layer.masters import is_dtensor, local
from moe_runtime.models.parallelize import layers_of

Groups = tuple[ProcessGroup, ...]


def _groups_that_split(parameter: Tensor, expert_group: ProcessGroup | None) -> Groups:
    """The groups over which a sum counts each of the parameter's elements once."""
    groups = []
    if is_dtensor(parameter):
        mesh = parameter.device_mesh
        groups = [mesh.get_group(axis) for axis, place in enumerate(parameter.placements) if not place.is_replicate()]
    # A layer on a mesh has its group among the parameter's axes already.
    ranks = [set(dist.get_process_group_ranks(group)) for group in groups]
    if expert_group is not None and set(dist.get_process_group_ranks(expert_group)) not in ranks:
        groups.append(expert_group)
    return tuple(group for group in groups if group.size() > 1)


def local_gradient(parameter: Tensor, layer: Experts | None) -> Tensor | None:
    """This rank's part of the parameter's gradient: `.grad`, or the buffer from its layer's `accumulate_into`."""
    if layer is not None and (masters := layer._masters).anchor is not None:
        matches = [parameter is getattr(layer, name) for name in masters.shapes]
        buffer = masters.gradient_buffers(parameter.device)[matches.index(True)]
        if buffer.shape != local(parameter).shape:
            raise ValueError("a layer that FSDP2 shards has buffers from accumulate_into; it must use .grad")
        return buffer
    gradient = parameter.grad
    if is_dtensor(parameter) and is_dtensor(gradient):
        if gradient.placements != parameter.placements:  # a partial sum's norm says nothing of the whole's
            parameter.grad = gradient = gradient.redistribute(placements=parameter.placements)
        return gradient.to_local()
    return gradient


def _alike(tensors: list[Tensor]) -> list[list[Tensor]]:
    """Lists of one device and dtype, which is what one launch takes."""
    lists = defaultdict(list)
    for tensor in tensors:
        lists[tensor.device, tensor.dtype].append(tensor)
    return list(lists.values())


def _sum_of_squares(gradients: list[Tensor], device: torch.device) -> Tensor:
    total = torch.zeros((), dtype=torch.float64, device=device)
    for tensors in _alike(gradients):
        norms = torch._foreach_norm(tensors, dtype=torch.promote_types(tensors[0].dtype, torch.float32))
        total += torch.stack(norms).double().square().sum().to(device)
    return total


def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """Scales the gradients so that the whole model's L2 norm is at most `max_norm`. Every rank calls it.

    Experts count once each, however many ranks share or repeat them. Any other plain tensor must have the same
    gradient on every rank, as it has after the backward pass of `data_parallel`.

    Args:
        model: A module, or a wrapper around it.
        max_norm: Infinity only measures.

    Returns:
        The norm before clipping, an FP32 scalar that is the same on every rank. The host does not wait for it.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model has type {type(model).__name__}; it must be the module itself, not its parameters")
    return clip_parameters(list(model.parameters()), model, max_norm)


@torch.no_grad()
def clip_parameters(parameters: list[Any], model: nn.Module, max_norm: float) -> Tensor:
    """`clip_grad_norm_` for some of the model's parameters."""
    if isinstance(max_norm, bool) or not isinstance(max_norm, int | float) or not max_norm >= 0:
        raise ValueError(f"max_norm is {max_norm!r}; it must be a number from 0 to infinity")
    layers = {parameter: layer for layer in layers_of(model) for parameter in layer.parameters()}
    # The parameters decide the collectives, not the gradients, which a rank may lack.
    parts: dict[Groups, list[Tensor]] = defaultdict(list)
    for parameter in parameters:
        layer = layers.get(parameter)
        gradients = parts[_groups_that_split(parameter, None if layer is None else layer.group)]
        if (gradient := local_gradient(parameter, layer)) is not None and gradient.numel():
            gradients.append(gradient)
    if not parts:
        return torch.zeros(())

    first = parameters[0]  # FSDP2 may keep shards on the CPU, where its groups cannot reach them
    device = torch.device(first.device_mesh.device_type) if is_dtensor(first) else first.device
    squares = [_sum_of_squares(gradients, device) for gradients in parts.values()]
    for groups, square in zip(parts, squares, strict=True):
        for group in groups:
            dist.all_reduce(square, group=group)
    norm = torch.stack(squares).sum().sqrt().float()
    if max_norm < math.inf:
        factor = (max_norm / (norm + 1e-6)).clamp(max=1)
        for tensors in _alike([gradient for gradients in parts.values() for gradient in gradients]):
            torch._foreach_mul_(tensors, factor.to(tensors[0].device))
    return norm
