"""Compares the sizes in config.json with the files' headers, before anything of those sizes is built."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from moe_runtime.loading.catalog import Catalog
from moe_runtime.loading.shards import Shards
from moe_runtime.models.names import Source

# Up to here a model on the meta device costs a second or two, and a hub's weights need not be downloaded to judge it.
_PLAUSIBLE_LAYERS = 512
_LAYER_COUNTS = "num_hidden_layers", "num_layers", "n_layer", "n_layers"
_NUMBER = re.compile(r"\.(\d+)\.")


def check_layers(fields: dict[str, Any], shards: Callable[[], Shards]) -> None:
    """`fields` are config.json's. Even a configuration's constructor may loop over the layers."""
    for key, value in fields.items():
        if isinstance(value, dict):
            check_layers(value, shards)
        elif key in _LAYER_COUNTS and isinstance(value, int) and value > _PLAUSIBLE_LAYERS:
            stored = {number[1] for name in shards() if (number := _NUMBER.search(name))}
            if value > len(stored):
                raise ValueError(f"config.json has {key} {value}; the checkpoint's tensors have {len(stored)} layers")


def check_sizes(wanted: Mapping[str, Tensor], catalog: Catalog, sources: Sequence[Source]) -> None:
    """Raises if these stored tensors cannot fill the meta tensors that are `wanted`.

    transformers allocates and initialises whatever it finds no fitting tensor for, and only then reports it.
    """
    shapes = {source.name: catalog.shape(source.name) for source in sources}
    whole = {source.target: source.name for source in sources if source.converter is None}
    for target, tensor in wanted.items():
        if (name := whole.get(target)) and math.prod(shapes[name]) != tensor.numel():
            raise catalog.wrong_shape(name, tensor.shape)
    # transformers joins or splits the others. It names a smaller shortfall itself, and exactly.
    needed, stored = sum(tensor.numel() for tensor in wanted.values()), sum(map(math.prod, shapes.values()))
    if needed > 2 * stored:
        largest = max(wanted, key=lambda name: (name not in whole, wanted[name].numel()))
        raise ValueError(
            f"config.json asks for {needed} weights, among them {largest} of shape {list(wanted[largest].shape)}; "
            f"the checkpoint has {stored}"
        )
