"""Starts accelerate and `Trainer` on the ranks of `run_ranks`."""

import os

import torch.distributed as dist


def as_torchrun_would(group, device):
    rank, local, size = str(group.rank()), str(group.rank() if device.index is None else device.index), group.size()
    os.environ.update(
        RANK=rank, LOCAL_RANK=local, WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1"
    )


def allow_fsdp_on_the_cpu():
    """accelerate takes an FSDP plugin only on a GPU, although its FSDP2 code runs over gloo as well."""
    from accelerate import DistributedType
    from accelerate.state import AcceleratorState, PartialState

    original = AcceleratorState.__init__

    def init(self, *args, fsdp_plugin=None, **kwargs):
        original(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None and self.distributed_type == DistributedType.MULTI_CPU:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            if self.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(self.mixed_precision)

    AcceleratorState.__init__ = init


def same_on_all_ranks(value):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, value)
    return all(each == value for each in everyone)
