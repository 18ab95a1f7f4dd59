"""A model's configuration, and the model without weights that it describes."""

import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig

from moe_runtime.loading.shards import Shards
from moe_runtime.loading.sizes import check_layers
from moe_runtime.loading.stored import block_size_of


def _aliased_config(fields: dict[str, Any]) -> Any:
    """For a `model_type` that transformers lacks: that of the class in `architectures`, if transformers has that."""
    kind, names = fields.get("model_type"), fields.get("architectures")
    name = str(names[0]) if isinstance(names, list) and names else ""
    if (known := getattr(getattr(transformers, name, None), "config_class", None)) is None:
        raise ValueError(
            f"config.json has model_type {kind!r} and architectures {names!r}, and transformers "
            f"{transformers.__version__} has neither; a checkpoint's custom code is never run"
        )
    warnings.warn(f"transformers has no model_type {kind!r}, so the model runs as its {name}", stacklevel=1)
    return known.from_dict({key: value for key, value in fields.items() if key not in ("model_type", "auto_map")})


def read_config(folder: Path, hub_name: str | None = None) -> tuple[Any, tuple[int, int]]:
    """The configuration of the model without its quantisation, and the block that a stored scale covers."""
    check_layers(fields := PreTrainedConfig.get_config_dict(folder)[0], lambda: Shards(folder, hub_name))
    if str(fields.get("model_type")) in CONFIG_MAPPING:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    else:
        config = _aliased_config(fields)
    outer, inner = (vars(each).pop("quantization_config", None) for each in (config, config.get_text_config()))
    return config, block_size_of(outer or inner)


def meta_model(config: Any) -> Any:
    """Its `config` is only the text part of this one, if `AutoModelForCausalLM` leaves out the other modalities."""
    for auto in AutoModelForCausalLM, AutoModelForImageTextToText:
        if type(config) in auto._model_mapping:
            with torch.device("meta"):
                return auto.from_config(config, trust_remote_code=False)
    raise ValueError(
        f"config.json has model_type {config.model_type!r}, which is neither a causal language model nor an "
        "image-text-to-text model; build it with transformers, and call parallelize"
    )
