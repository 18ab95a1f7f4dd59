"""DistributedDataParallel for a model whose ranks hold different experts."""

from collections.abc import Iterable
from functools import partial
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

from moe_runtime.layer.experts import Experts
from moe_runtime.layer.masters import local
from moe_runtime.models.parallelize import layers_of
from moe_runtime.parallel.gradient_norm import local_gradient
from moe_runtime.parallel.replicas import as_group, replicas_of


@torch.no_grad()
def _broadcast(tensors: Iterable[Tensor], group: ProcessGroup) -> None:
    """From the group's first rank, as bytes, since gloo refuses FP8."""
    for tensor in map(local, tensors):
        if tensor.numel():
            dense = tensor.contiguous()
            dist.broadcast(dense.view(-1).view(torch.uint8), group=group, group_src=0)
            tensor.copy_(dense)


class _Averager:
    """Averages each expert gradient over its replicas while the backward pass goes on."""

    def __init__(self) -> None:
        self._is_on = self._awaits_backward = False
        self._in_flight: list[dist.Work] = []

    def on_forward(self, synchronises: bool) -> None:
        """As in DDP, a forward pass outside `no_sync` decides for the next backward pass."""
        self._is_on = self._awaits_backward = synchronises or self._awaits_backward

    @torch.no_grad()
    def start(self, parameter: Tensor, layer: Experts, replicas: ProcessGroup, *gradients: Any) -> None:
        self._awaits_backward = False
        if self._is_on and (gradient := local_gradient(parameter, layer)) is not None:
            gradient.div_(replicas.size())
            self._in_flight.append(dist.all_reduce(gradient, group=replicas, async_op=True))
            torch.autograd.Variable._execution_engine.queue_callback(self._finish)

    def _finish(self) -> None:
        while self._in_flight:
            self._in_flight.pop().wait()


class ExpertDataParallel(DistributedDataParallel):
    def __init__(
        self, model: nn.Module, group: ProcessGroup, replicas: dict[Experts, ProcessGroup], **options: Any
    ) -> None:
        own = {tensor for layer in layers_of(model) for tensor in chain(layer.parameters(), layer.buffers())}
        named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
        theirs = getattr(model, "_ddp_params_and_buffers_to_ignore", [])
        ignored = {*theirs, *(name for name, tensor in named if tensor in own)}
        dense = [tensor for name, tensor in named if name not in ignored]
        syncs_now, has_dense_gradients = options.get("init_sync", True), any(t.requires_grad for t in dense)
        if has_dense_gradients:
            self._set_params_and_buffers_to_ignore_for_model(model, sorted(ignored))
            try:
                super().__init__(model, process_group=group, **options)
            finally:  # or a plain DDP around the same model would pass for one that knows the experts
                self._set_params_and_buffers_to_ignore_for_model(model, theirs)
        else:  # DDP refuses a model in which only the experts train
            nn.Module.__init__(self)
            self.process_group, self.parameters_to_ignore, self.require_backward_grad_sync = group, ignored, True
            self.module = model
            _broadcast(dense if syncs_now else (), group)
        self._has_dense_gradients = has_dense_gradients

        # A parameter's node lives only while something holds it, so the hooks go with this wrapper.
        self._averager, self._nodes = _Averager(), []
        for layer, replica_group in replicas.items():
            if syncs_now:
                _broadcast(chain(layer.parameters(), layer.buffers()), replica_group)
                layer.refresh_weights()
            for parameter in filter(lambda parameter: parameter.requires_grad, layer.parameters()):
                self._nodes.append(get_gradient_edge(parameter).node)
                self._nodes[-1].register_hook(partial(self._averager.start, parameter, layer, replica_group))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            self._averager.on_forward(self.require_backward_grad_sync)
        return (super().forward if self._has_dense_gradients else self.module)(*args, **kwargs)


def data_parallel(
    model: nn.Module,
    group: ProcessGroup | DeviceMesh | None = None,
    replicas: ProcessGroup | DeviceMesh | None = None,
    **ddp_options: Any,
) -> DistributedDataParallel:
    """Wraps a model with `Experts` layers, so that every gradient is that of the mean of the ranks' losses.

    It sets each trainable layer's `gradient_scale`. Every rank of `group` calls it.

    Args:
        group: All the ranks that train together; None is the default group.
        replicas: The ranks that hold the same experts as this one. It is needed where a layer's group has more than
            one rank and fewer than `group`.
        ddp_options: They go to `DistributedDataParallel`, and apply to everything but the experts.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model has type {type(model).__name__}; it must be a torch.nn.Module")
    for name in ("process_group", "device_mesh"):
        if name in ddp_options:
            raise TypeError(f"data_parallel takes no {name}; pass it as group")
    everyone = as_group("group", group) or dist.group.WORLD
    if everyone is None:
        raise ValueError("group is None and there is no default group; call torch.distributed.init_process_group first")
    if meta := [name for name, tensor in chain(model.named_parameters(), model.named_buffers()) if tensor.is_meta]:
        raise ValueError(f"the model's {meta[0]} is on the meta device; it must hold data")
    layers = layers_of(model)
    wrapper = ExpertDataParallel(model, everyone, replicas_of(layers, everyone, replicas), **ddp_options)
    for layer in layers:
        if layer.trainable:  # its gradient sums its own group's losses, and the replicas average it
            layer.gradient_scale = 1 / (1 if layer.group is None else layer.group.size())
    return wrapper
