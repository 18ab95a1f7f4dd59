"""Hands a checkpoint's tensors to transformers as plain floats, and checks what it makes of them."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers.utils import logging

from moe_runtime.loading.finite import check_finite, first_not_finite
from moe_runtime.loading.shards import Shards
from moe_runtime.loading.stored import read_matrix, scale_name_of

_FLOATS = "BF16", "F16", "F32", "F64"
_BOUNDS = "_min", "_max"  # the ends of the names of Gemma 4's clipping limits, which are infinite if it has none


def is_quantized(shards: Shards, name: str) -> bool:
    """Whether a cast would give other numbers than were meant. Integers that are no weights are tables or masks."""
    if (dtype := shards.dtype(name)) in _FLOATS:
        return False
    is_weight = name.endswith(("weight", "bias", "_proj")) and dtype != "BOOL"
    return dtype.startswith("F") or is_weight or scale_name_of(shards, name) is not None


def read_floats(shards: Shards, name: str, config: Any, block: tuple[int, int]) -> Tensor:
    if not is_quantized(shards, name):
        return shards.read(name)
    dtype, shape = config.dtype or torch.bfloat16, shards.shape(name)
    if len(shape) != 3:
        return read_matrix(shards, name, block).floats().to(dtype)
    return torch.stack([read_matrix(shards, name, block, index).floats().to(dtype) for index in range(shape[0])])


def pretrained(kind: Any, shards: Shards, names: Iterable[str], folder: str | None, **source: Any) -> Any:
    """`kind.from_pretrained`, which has to find each of its tensors among the stored ones of these `names`, finite."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # what its report would list is raised below
    try:
        options = {"dtype": "auto", "output_loading_info": True, "ignore_mismatched_sizes": True}
        model, report = kind.from_pretrained(folder, **source, **options)
    finally:
        logging.set_verbosity(verbosity)
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"the checkpoint lacks {len(missing)} tensors, such as {missing[0]}")
    for name, stored, wanted in sorted(report["mismatched_keys"]):
        raise ValueError(f"{name} has shape {list(stored)}; config.json makes it {list(wanted)}")
    loaded = {name: tensor for name, tensor in model.state_dict().items() if not name.endswith(_BOUNDS)}
    if bad := first_not_finite(loaded):
        for name in (name for name in names if not name.endswith(_BOUNDS)):  # the user knows it by its stored name
            check_finite(name, shards.read(name))
        raise ValueError(f"{bad} has values beyond the range of {loaded[bad].dtype}, which config.json asks for")
    return model
