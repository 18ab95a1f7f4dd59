"""Shows a model rows of preallocated tensors as its cache, where each row is at a position of its own.

transformers' caches and masks have one position for the whole batch. Its attention and its rules for masks are used
as they are.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, causal_mask_function, sdpa_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

# Layers that hold nothing but keys and values, with a column for each token, and states of a fixed size.
_PLAIN_LAYERS = {
    *("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer", "LinearAttentionLayer"),
    *("LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"),
}
_COLUMNS, _STATES = ("keys", "values"), ("conv_states", "recurrent_states")

Place = tuple[int, str, int | None]  # of a tensor: its layer, its attribute, and for a state its index there


def tensors_of(cache: Any) -> dict[Place, Tensor]:
    """Each has a row for each sequence. Raises for a cache that holds anything else."""
    if type(cache) is not DynamicCache:
        raise TypeError(f"the model has a {type(cache).__name__}")
    found: dict[Place, Any] = {}
    for number, layer in enumerate(cache.layers):
        if type(layer).__name__ not in _PLAIN_LAYERS:
            raise TypeError(f"the model's cache has a {type(layer).__name__}")
        found |= {(number, name, None): getattr(layer, name, None) for name in _COLUMNS}
        found |= {(number, name, i): state for name in _STATES for i, state in getattr(layer, name, {}).items()}
    return {place: tensor for place, tensor in found.items() if tensor is not None}


class SlotCache(Cache):
    """For one new token in each row, at `positions` [rows]. `template` is a cache that the model has filled."""

    def __init__(self, template: Any, tensors: dict[Place, Tensor], positions: Tensor, columns: int) -> None:
        super().__init__(layers=[copy.copy(layer) for layer in template.layers])
        self._positions, self._columns = positions, columns
        for (number, name, index), tensor in tensors.items():
            layer, rows = self.layers[number], tensor[: len(positions)]
            setattr(layer, name, rows[:, :, :columns] if index is None else {**getattr(layer, name), index: rows})

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        layer: Any = self.layers[layer_idx]
        index = self._positions.view(-1, 1, 1, 1)
        layer.keys.scatter_(2, index.expand_as(keys), keys)
        layer.values.scatter_(2, index.expand_as(values), values)
        return layer.keys, layer.values

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._columns, 0

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return 0  # `_mask` adds each row's

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        """There is no such number. A model that computes with it fails its trial, and keeps its own cache."""
        return None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with (
            _wrapped(ALL_MASK_ATTENTION_FUNCTIONS, "sdpa", self._mask),
            _wrapped(ALL_MASK_ATTENTION_FUNCTIONS, "eager", self._additive_mask),
            _wrapped(ALL_ATTENTION_FUNCTIONS, "sdpa", partial(_grouped_attention, cache(_as_additive))),
        ):
            yield

    def _mask(self, make: Callable[..., Any], mask_function: Any = causal_mask_function, **options: Any) -> Any:
        def shifted(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return mask_function(row, head, query + self._positions[row], key)

        return make(**options | {"mask_function": shifted, "allow_is_causal_skip": False})

    def _additive_mask(self, _: Any, dtype: torch.dtype = torch.float32, **options: Any) -> Tensor:
        """transformers 5.17's own copies a zero from the host, which a graph cannot capture."""
        return _as_additive(self._mask(sdpa_mask, **options), dtype, torch.finfo(dtype).min)


@contextmanager
def _wrapped(functions: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    functions[name] = partial(wrapper, original := functions[name])
    try:
        yield
    finally:
        functions[name] = original


def _as_additive(mask: Tensor, dtype: torch.dtype, hidden: float = -torch.inf) -> Tensor:
    return mask.new_full(mask.shape, hidden, dtype=dtype).masked_fill_(mask, 0) if mask.dtype == torch.bool else mask


def _grouped_attention(
    as_additive: Callable[[Tensor, torch.dtype], Tensor],
    attend: Callable[..., Any],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *args: Any,
    **options: Any,
) -> Any:
    """Passes the heads that share keys as one head's queries. transformers 5.17 would copy the cache for each."""
    (rows, heads, length, width), mask = query.shape, args[0] if args else options.get("attention_mask")
    is_per_head = options.get("position_bias") is not None or (mask is not None and mask.shape[1] > 1)
    if mask is None or length > 1 or heads == key.shape[1] or is_per_head:
        return attend(module, query, key, value, *args, **options)
    grouped = query.reshape(rows, key.shape[1], -1, width)
    options.pop("attention_mask", None)
    mask = as_additive(mask, query.dtype)  # once in a step, where torch's attention would in every layer
    output, _ = attend(SimpleNamespace(is_causal=False), grouped, key, value, mask, *args[1:], **options)
    return output.transpose(1, 2).reshape(rows, 1, heads, -1), None
