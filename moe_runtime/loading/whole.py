"""Reads a whole model as transformers holds it, for training and for its export."""

import json
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from moe_runtime.loading.config import meta_model, read_config
from moe_runtime.loading.names import sources_of
from moe_runtime.loading.shards import Shards
from moe_runtime.loading.sizes import check_sizes
from moe_runtime.loading.tensors import is_quantized, pretrained, read_floats


def read_model(folder: str) -> Any:
    """On the CPU, in the dtype that config.json names. FP8 weights are dequantised to that."""
    (config, block), shards = read_config(path := Path(folder)), Shards(path, None)
    probe = meta_model(config)
    sources = [source for found in sources_of(shards, probe).values() for source in found]
    check_sizes(dict(probe.named_parameters()), shards, sources)
    names = [source.name for source in sources]
    has_quantizer = json.loads((path / "config.json").read_bytes()).get("quantization_config") is not None
    if not has_quantizer and not any(is_quantized(shards, name) for name in names):
        options = {"config": probe.config, "use_safetensors": True, "trust_remote_code": False}
        return pretrained(type(probe), shards, names, folder, **options)
    tensors = {name: read_floats(shards, name, config, block) for name in names}
    model = pretrained(type(probe), shards, names, None, config=probe.config, state_dict=tensors)
    if (path / "generation_config.json").is_file():
        model.generation_config = GenerationConfig.from_pretrained(path)
    return model
