"""What takes the place of CUDA graphs on the CPU."""

from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from moe_runtime.generation import graphs, trials

aten = torch.ops.aten


class NoHostWaits(TorchDispatchMode):
    """Raises at what would wait for a GPU, or copy to it."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            by_value = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
            waits = op.overloadpacket is aten.lift_fresh or by_value & set(op.tags)
        if waits:
            raise RuntimeError(f"called a synchronizing operation, {op}")
        with self:  # inference mode hands over composite operations whole
            result = op.decompose(*args, **kwargs)
        return op(*args, **kwargs) if result is NotImplemented else result


def stand_in(step, pool=None):
    return SimpleNamespace(replay=step, pool=lambda: None)


def allow_replay(patch, device):
    if device.type == "cpu":
        patch.setattr(trials, "unsupported_reason", lambda device: None)
        patch.setattr(graphs, "no_host_waits", NoHostWaits)
        patch.setattr(graphs, "capture", stand_in)
