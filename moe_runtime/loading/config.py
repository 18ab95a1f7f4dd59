"""A model's configuration, and the model without weights that it describes."""

import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig

from moe_runtime.loading.quantization import Quantization, quantization_of
from moe_runtime.loading.shards import Shards
from moe_runtime.loading.sizes import check_layers

_AUTO_CLASSES: Any = AutoModelForCausalLM, AutoModelForImageTextToText, transformers.AutoModelForTokenClassification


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


def read_config(folder: Path, hub_name: str | None = None) -> tuple[Any, Quantization]:
    """The configuration of the model without its quantisation, and what it said of that."""
    check_layers(fields := PreTrainedConfig.get_config_dict(folder)[0], lambda: Shards(folder, hub_name))
    if str(fields.get("model_type")) in CONFIG_MAPPING:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    else:
        config = _aliased_config(fields)
    outer, inner = (vars(each).pop("quantization_config", None) for each in (config, config.get_text_config()))
    return config, quantization_of(outer or inner)


def _thinker(config: Any) -> Any:
    """Qwen3-Omni as a whole has no `forward`. Its thinker takes all modalities and writes text; the rest speaks it."""
    if (thinker := getattr(config, "thinker_config", None)) is None:
        return config
    thinker.dtype = config.dtype or thinker.dtype
    return thinker


def meta_model(config: Any, any_task: bool = False) -> Any:
    """Its `config` is only a part of this one, if the model's class leaves out other modalities.

    Without `any_task` it has to predict the next token, as the commands need.
    """
    config = _thinker(config)
    auto = next((auto for auto in _AUTO_CLASSES if type(config) in auto._model_mapping), None)
    if auto is None:
        raise ValueError(
            f"config.json has model_type {config.model_type!r}, which is neither a causal language model, an "
            "image-text-to-text model nor a token classifier; build it with transformers, and call parallelize"
        )
    with torch.device("meta"):
        model = auto.from_config(config, trust_remote_code=False)
    if not any_task and not isinstance(model, transformers.GenerationMixin):
        raise ValueError(
            f"config.json has model_type {config.model_type!r}, whose {type(model).__name__} does not predict the "
            "next token; run or train it from Python, with load_model or parallelize"
        )
    return model
