"""Has transformers load all of a model but its experts, with its own renaming, tying and choice of types."""

import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import logging

from moe_kernels.formats import FP8
from moe_runtime.loading.checkpoint import meta_model
from moe_runtime.loading.experts import is_expert_tensor
from moe_runtime.loading.shards import Shards
from moe_runtime.loading.stored import SCALE_SUFFIXES, read_matrix
from moe_runtime.models.model_experts import form_of
from moe_runtime.models.parallelize import experts_modules

_LAYER = re.compile(r"\blayers\.(\d+)\.")


def _dense_tensors(shards: Shards, config: Any, block: tuple[int, int]) -> dict[str, Tensor]:
    """Layers past the last are left out: some checkpoints keep a multi-token prediction head there."""
    tensors, layers = {}, config.get_text_config().num_hidden_layers
    for name in shards:
        is_scale = any(name.endswith(suffix) and name.removesuffix(suffix) in shards for suffix in SCALE_SUFFIXES)
        if is_scale or name.endswith(".input_scale") or is_expert_tensor(name):
            continue
        if (layer := _LAYER.search(name)) is None or int(layer[1]) < layers:
            tensors[name] = shards.read(name)
            if tensors[name].dtype == FP8:
                tensors[name] = read_matrix(shards, name, block).floats().to(config.dtype or torch.bfloat16)
    return tensors


def load_dense(shards: Shards, config: Any, block: tuple[int, int]) -> Any:
    """A model on the CPU, whose experts' weights are on the meta device."""
    kind: Any = type(probe := meta_model(config))
    experts_modules(probe)
    held: list[tuple[nn.Module, str, nn.Parameter]] = []

    def without_experts(model: nn.Module, *args: Any, **kwargs: Any) -> None:
        """Hides the experts' weights. transformers would allocate them and fill them at random, as it gets none."""
        kind.__init__(model, *args, **kwargs)
        for module in experts_modules(model):
            held.extend((module, name, module._parameters.pop(name)) for name in form_of(module).parameters)
            module._is_hf_initialized = True

    hollow: Any = type(kind.__name__, (kind,), {"__init__": without_experts, "__module__": kind.__module__})
    tensors, verbosity = _dense_tensors(shards, config, block), logging.get_verbosity()
    logging.set_verbosity_error()  # what its report would list is raised below
    try:
        options = {"dtype": "auto", "output_loading_info": True, "ignore_mismatched_sizes": True}
        model, report = hollow.from_pretrained(None, config=config, state_dict=tensors, **options)
    finally:
        logging.set_verbosity(verbosity)
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"the checkpoint lacks {len(missing)} tensors, such as {missing[0]}")
    for name, stored, wanted in sorted(report["mismatched_keys"]):
        raise ValueError(f"{name} has shape {list(stored)}; config.json makes it {list(wanted)}")
    model.__class__ = kind
    for module, name, weight in held:
        module.register_parameter(name, weight)
    return model
