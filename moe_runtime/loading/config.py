"""A model's configuration, and the model without weights that it describes."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from moe_runtime.loading.shards import Shards
from moe_runtime.loading.sizes import check_layers
from moe_runtime.loading.stored import block_size_of


def read_config(folder: Path, hub_name: str | None = None) -> tuple[Any, tuple[int, int]]:
    """The configuration of the model without its quantisation, and the block that a stored scale covers."""
    check_layers(PreTrainedConfig.get_config_dict(folder)[0], lambda: Shards(folder, hub_name))
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    return config, block_size_of(vars(config).pop("quantization_config", None))


def meta_model(config: Any) -> Any:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, trust_remote_code=False)
