"""Hands a checkpoint's tensors to transformers as plain floats, and checks what it makes of them."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers.utils import logging

from moe_runtime.loading.catalog import Catalog
from moe_runtime.loading.finite import check_finite, first_not_finite

_BOUNDS = "_min", "_max"  # the ends of the names of Gemma 4's clipping limits, which are infinite if it has none


def read_floats(catalog: Catalog, names: Iterable[str], config: Any) -> dict[str, Tensor]:
    """Those that are quantised are dequantised to the dtype that the configuration names."""
    return {name: catalog.floats(name, config.dtype or torch.bfloat16) for name in names}


def pretrained(kind: Any, catalog: Catalog, names: Iterable[str], folder: str | None, **source: Any) -> Any:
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
        for name in names:  # the user knows it by its stored name. Quantised ones were checked as they were read
            if not name.endswith(_BOUNDS) and not catalog.is_quantized(name):
                check_finite(name, catalog.shards.read(name))
        raise ValueError(f"{bad} has values beyond the range of {loaded[bad].dtype}, which config.json asks for")
    return model
