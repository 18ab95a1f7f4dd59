"""Finds the ranks that hold the same experts, and gives the experts the form that FSDP2 needs."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from moe_runtime.layer.experts import Experts
from moe_runtime.layer.masters import local
from moe_runtime.layer.wrappers import is_spread
from moe_scheduling.placement import chunk_of


def spread_layers(*models: nn.Module) -> list[Experts]:
    return [module for model in models for module in model.modules() if is_spread(module)]  # type: ignore[misc]


def rank_table(layers: list[Experts]) -> list[list[int]]:
    """The ranks of each expert group. A column has those that hold the same experts. All ranks call it."""
    own = {tuple(dist.get_process_group_ranks(layer.group)) for layer in layers}
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, own)
    table = sorted(map(list, set().union(*everyone)))
    if len({len(row) for row in table}) > 1 or sorted(r for row in table for r in row) != list(range(len(everyone))):
        raise ValueError(f"the layers' groups have the ranks {table}; they must be of one size, with each rank in one")
    return table


def new_replica_group(table: list[list[int]]) -> ProcessGroup | None:
    columns = [list(column) for column in zip(*table, strict=True)]
    return dist.new_subgroups_by_enumeration(columns)[0] if len(table) > 1 else None


def _move_to_mesh(layer: Experts, mesh: DeviceMesh, dtype: torch.dtype | None) -> None:
    """Replaces the masters by DTensors, which FSDP2's checkpoints and the optimiser's fused steps need."""
    masters, count = layer._masters, layer._config.num_experts
    if layer.placement != [list(chunk_of(count, mesh.size(), r)) for r in range(mesh.size())]:
        raise ValueError(
            f"the ranks hold the experts {layer.placement}, unlike a DTensor's shards; for FSDP2, give parallelize "
            "a DeviceMesh as group, and no placement"
        )
    masters.mesh, olds = mesh, list(layer.parameters())
    shards = [local(old.detach()).to(dtype if old.requires_grad else None) for old in olds]
    layer._set_parameters(masters.parameters_over(*shards))
    for new, old in zip(layer.parameters(), olds, strict=True):
        new.requires_grad_(old.requires_grad)
    masters.after_move()


def _leave_out(layer: Experts, state: dict[str, Any], prefix: str, _: Any) -> None:
    """FSDP2's checkpoints take all buffers to be the same on every rank. Quantised experts never change in training."""
    for key in [key for key in state if key.startswith(prefix)]:
        del state[key]


def _put_back(layer: Experts, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if not isinstance(state.get(f"{prefix}_weights._extra_state"), torch.Tensor):  # torch may put a placeholder there
        state.update(layer._weights.state_dict(prefix=f"{prefix}_weights."))


def prepare_for_fsdp2(accelerator: Any, layers: list[Experts]) -> None:
    """Before accelerate shards the rest of the model. With replicas, FSDP2 shards each expert over those."""
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard

    plugin, device = accelerator.state.fsdp_plugin, accelerator.device
    if plugin.cpu_ram_efficient_loading:
        raise ValueError(
            "with cpu_ram_efficient_loading, FSDP would give all ranks the experts of rank 0; turn it off (for "
            "accelerate launch, --fsdp_cpu_ram_efficient_loading false), and use moe_runtime.load_model, with which "
            "each rank reads only its own"
        )
    table, group = rank_table(layers), layers[0].group
    assert group is not None
    groups = [new_replica_group(table) or dist.new_subgroups(1)[0], group]
    mesh = DeviceMesh.from_group(groups, device.type, table, mesh_dim_names=("data", "expert"))
    options = {"mp_policy": plugin.mixed_precision_policy, "offload_policy": plugin.cpu_offload}
    for layer in layers:
        layer.to(device)
        if not layer.trainable:
            layer.register_state_dict_post_hook(_leave_out)
            layer.register_load_state_dict_pre_hook(_put_back)
            continue
        # accelerate widens the other parameters in a way that a DTensor ignores.
        _move_to_mesh(layer, mesh["expert"], None if accelerator.mixed_precision == "no" else torch.float32)
        layer.gradient_scale = 1 / group.size()
        if len(table) > 1 or type(plugin.cpu_offload).__name__ == "CPUOffloadPolicy":
            given = {name: value for name, value in options.items() if value}
            fully_shard(layer, mesh=mesh["data"], shard_placement_fn=lambda _: Shard(1), **given)
