"""Reads a whole model as transformers holds it, for training and for its export."""

import json
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from moe_runtime.loading.catalog import Catalog
from moe_runtime.loading.config import meta_model, read_config
from moe_runtime.loading.shards import Shards
from moe_runtime.loading.sizes import check_sizes
from moe_runtime.loading.tensors import pretrained, read_floats
from moe_runtime.models.names import sources_of


def read_model(folder: str) -> Any:
    """On the CPU, in the dtype that config.json names. Quantised weights are dequantised to that."""
    config, quantization = read_config(path := Path(folder))
    catalog, probe = Catalog(Shards(path, None), quantization), meta_model(config)
    sources = [source for found in sources_of(catalog, probe).values() for source in found]
    check_sizes(dict(probe.named_parameters()), catalog, sources)
    names = [source.name for source in sources]
    has_quantizer = json.loads((path / "config.json").read_bytes()).get("quantization_config") is not None
    if not has_quantizer and not any(map(catalog.is_quantized, names)):
        options = {"config": probe.config, "use_safetensors": True, "trust_remote_code": False}
        return pretrained(type(probe), catalog, names, folder, **options)
    tensors = read_floats(catalog, names, config)
    model = pretrained(type(probe), catalog, names, None, config=probe.config, state_dict=tensors)
    if (path / "generation_config.json").is_file():
        model.generation_config = GenerationConfig.from_pretrained(path)
    return model
