"""One pass of a transformers model, or of a rank that has no tokens for it."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moe_runtime.generation.norms import fuse_norms
from moe_runtime.layer.experts import Experts
from moe_runtime.models.parallelize import layers_of


def cache_name(model: Any) -> str:
    """transformers has renamed that argument."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def without_padding(inputs: tuple[Any, ...], is_padding: Tensor) -> tuple[Any, ...]:
    """A layer's inputs, in which padding goes to no expert. Some models give the layer several rows for each token."""
    x, ids, *others = inputs
    return x, ids.reshape(is_padding.numel(), -1).masked_fill(is_padding.view(-1, 1), -1).view(ids.shape), *others


class Forward:
    def __init__(self, model: Any) -> None:
        self.model, self.layers, self._cache_name = model, layers_of(model), cache_name(model)
        self.device: torch.device = model.device
        self.calls = self.layers  # those of a pass over text, in order. A trial finds them
        self._is_padding: Tensor | None = None
        if self.device.type == "cuda":
            fuse_norms(model)
        for layer in self.layers:
            layer.register_forward_pre_hook(self._skip_padding)

    def __call__(
        self,
        ids: Tensor,
        positions: Tensor,
        cache: Any,
        is_padding: Tensor | None = None,
        mask: Tensor | None = None,
        keep: int = 1,
    ) -> tuple[Tensor, Any]:
        """The logits of the last `keep` columns, and the cache, which the model makes if it is given none."""
        inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": mask, self._cache_name: cache}
        self._is_padding = None if is_padding is None else is_padding.reshape(-1, 1)
        try:
            output = self.model(**inputs, use_cache=True, logits_to_keep=keep, output_router_logits=False)
        finally:
            self._is_padding = None
        return output.logits[:, -keep:], output.get(self._cache_name)

    def idle(self) -> None:
        """This rank's experts still serve the others."""
        for layer in self.calls:
            nothing = layer._runner.no_tokens()
            layer(nothing.x, nothing.ids, nothing.weights)

    def use_layout(self, layout: str) -> None:
        if self.layers and self.layers[0].layout != layout:
            for layer in self.layers:
                layer.layout = layout

    def check(self) -> None:
        """On a GPU, a peer's failure shows only here."""
        for layer in self.layers:
            layer.check()

    @contextmanager
    def without_experts(self) -> Iterator[list[Experts]]:
        """The model then sends nothing and counts no rows. Yields a list that gets each layer that it calls."""
        called: list[Experts] = []

        def skip(layer: Experts, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            called.append(layer)
            return torch.zeros_like(x)

        for layer in self.layers:
            vars(layer)["forward"] = partial(skip, layer)
        try:
            yield called
        finally:
            for layer in self.layers:
                del vars(layer)["forward"]

    def _skip_padding(self, _: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if (is_padding := self._is_padding) is None or not len(args[1]) or len(args[1]) % len(is_padding):
            return None
        return without_padding(args, is_padding)
