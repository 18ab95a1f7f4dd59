"""Lets ranks run different numbers of forward passes. One that has finished goes on serving its experts."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from moe_runtime.layer.wrappers import is_spread
from moe_runtime.models.adapters import entries_of

_announcing: weakref.WeakSet[Any] = weakref.WeakSet()  # layers, so that blocks may be nested


def _wanted(layer: Any, index: int | None) -> int | None:
    """Tells the layer's group which layer this rank calls next, if any. Returns the one that any rank calls."""
    wishes = set(layer._sharding.ep_group.communicator.gather(index, layer._store.device)) - {None}
    if len(wishes) > 1:
        raise ValueError(f"the ranks are about to call the layers {sorted(wishes)}; they must go in the same order")
    return wishes.pop() if wishes else None


def _announce(index: int, layer: Any, *_: Any) -> None:
    if not torch.is_grad_enabled() and layer in _announcing:
        _wanted(layer, index)


@contextmanager
def uneven_batches(model: nn.Module) -> Iterator[None]:
    """In this block, ranks may run the model a different number of times without gradients. All ranks enter it.

    At its end each rank computes its experts for the others, until all have reached the end. Each such call of a layer
    costs one more exchange, for which the host waits.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model has type {type(model).__name__}; it must be a torch.nn.Module")
    entries = {layer: entry for layer, entry in entries_of(model).items() if is_spread(layer)}
    layers: list[Any] = list(entries)
    if len({layer.group for layer in layers}) > 1:
        raise ValueError("the model's layers have different groups; they must have the same")
    with ExitStack() as stack:
        for index, layer in enumerate(layers):
            if layer not in _announcing:
                _announcing.add(layer)
                stack.callback(_announcing.discard, layer)
                stack.enter_context(layer.register_forward_pre_hook(partial(_announce, index)))
        yield
        while layers and (wanted := _wanted(layers[0], None)) is not None:
            _announcing.discard(layer := layers[wanted])
            try:
                with torch.no_grad():
                    batch = layer._runner.no_tokens()
                    entries[layer](batch.x, batch.ids, batch.weights)
            finally:
                _announcing.add(layer)
