"""Writes a transformers checkpoint one file at a time, under the tensor names that the family publishes."""

import copy
import json
import math
import re
import shutil
import tempfile
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from moe_kernels.formats import BLOCK
from moe_runtime.models.plain import plain_parameters
from moe_runtime.models.saving.header import header_bytes
from moe_runtime.models.side import unwrapped_name

_INDEX = "model.safetensors.index.json"
_ONE_FILE_BYTES = 5 * 10**9  # a larger model has a file for each decoder layer
_WEIGHTS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors")


def _decoder_layer(name: str) -> str:
    """The name up to its first number, such as "model.layers.3."; empty if it has none."""
    return match[0] if (match := re.match(r".*?\.\d+\.", name)) else ""


def by_file(tensors: Iterable[str], experts: Collection[str]) -> list[list[str]]:
    """transformers may store several modules of a decoder layer as one tensor, so a file has the whole layer."""
    files: dict[str, list[str]] = {prefix: [] for prefix in ("", *map(_decoder_layer, experts))}
    for name in (*tensors, *experts):
        files.get(_decoder_layer(name), files[""]).append(name)
    return list(files.values())


def tied_names(model: Any, held: dict[str, Any]) -> set[str]:
    """Those that transformers fills from another tensor when it loads. `held` has what each name stands for."""
    ties = model.all_tied_weights_keys.items()
    return {name for name, source in ties if name in held and held[name] is held.get(source)}


def _join(parts: list[Path], target: Path) -> None:
    """Makes one safetensors file of several."""
    found = []
    for path in parts:
        with path.open("rb") as file:
            start = 8 + (length := int.from_bytes(file.read(8), "little"))
            entries = json.loads(file.read(length)).items()
        found += [(name, entry, path, start) for name, entry in entries if name != "__metadata__"]
    sizes = {name: entry["data_offsets"][1] - entry["data_offsets"][0] for name, entry, *_ in found}
    found.sort(key=lambda each: -sizes[each[0]] // max(math.prod(each[1]["shape"]), 1))  # so that all are aligned
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, entry, *_ in found:
        header[name] = entry | {"data_offsets": [end, end := end + sizes[name]]}
    with target.open("wb") as out:
        out.write(header_bytes(header))
        for name, entry, path, start in found:
            with path.open("rb") as file:
                file.seek(start + entry["data_offsets"][0])
                out.write(file.read(sizes[name]))


def no_fp8_form(model: nn.Module) -> ValueError:
    return ValueError(
        f"block FP8 checkpoints have a matrix without a bias for each expert, and those of {type(model).__name__} do "
        "not; leave weight_format out"
    )


def _implied_settings(config: Any) -> dict[str, Any]:
    """Fields of the published models that transformers does without, and that vLLM needs."""
    if config.model_type == "deepseek_v3":
        return {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    if config.model_type == "glm4_moe":
        return {"head_dim": config.hidden_size // config.num_attention_heads}
    return {}


class CheckpointWriter:
    """The files go to a hidden folder within `folder`, and `finish` moves them out of it."""

    def __init__(self, model: Any, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._model, self._folder = model, folder
        self._partial = Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))
        self._names: list[list[str]] = []  # in each file
        self._bytes, self._has_fp8 = 0, False
        self._float_modules = {unwrapped_name(n) for n, m in model.named_modules() if isinstance(m, nn.Linear)}

    def _published(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        from transformers.core_model_loading import revert_weight_conversion

        ignored = self._model._keys_to_ignore_on_save or ()
        with plain_parameters(self._model):
            return revert_weight_conversion(self._model, {k: v for k, v in tensors.items() if k not in ignored})

    def add(self, tensors: dict[str, Tensor], scales: dict[str, Tensor]) -> None:
        """Both have the names and layouts of the plain model's state dict. `scales` are those of FP8 tensors."""
        from safetensors.torch import save_file

        stored, scales = self._published(tensors), self._published(scales)
        if not all(name.endswith(".weight") and stored[name].dim() == 2 for name in scales):
            raise no_fp8_form(self._model)
        matrices = {name for name, tensor in stored.items() if tensor.dim() == 2 and name.endswith(".weight")}
        self._float_modules |= {name.removesuffix(".weight") for name in matrices.difference(scales)}
        self._has_fp8 |= bool(scales)
        for name, scale in scales.items():  # a conversion may have dropped an axis of one block
            stored[f"{name}_scale_inv"] = scale.reshape(len(stored[name]) // BLOCK, -1)
        stored = {name: tensor.contiguous() for name, tensor in stored.items()}
        save_file(stored, self._partial / str(len(self._names)), metadata={"format": "pt"})
        self._names.append(list(stored))
        self._bytes += sum(tensor.nbytes for tensor in stored.values())

    def _write_settings(self) -> None:
        config = copy.deepcopy(self._model.config)
        config.dtype, config.architectures = self._model.dtype, [type(self._model).__name__.removeprefix("FSDP")]
        config.update({name: value for name, value in _implied_settings(config).items() if not hasattr(config, name)})
        if self._has_fp8:
            config.quantization_config = {
                "quant_method": "fp8",
                "activation_scheme": "dynamic",
                "weight_block_size": [BLOCK, BLOCK],
                "modules_to_not_convert": sorted(self._float_modules),
            }
        config.save_pretrained(self._partial)
        if self._model.can_generate():  # its `save_pretrained` refuses settings that transformers loads
            self._model.generation_config.to_json_file(self._partial / "generation_config.json")

    def _name_files(self) -> None:
        if self._bytes <= _ONE_FILE_BYTES:
            parts = [self._partial / str(number) for number in range(len(self._names))]
            _join(parts, self._partial / "model.safetensors")
            for part in parts:
                part.unlink()
            return
        files: dict[str, str] = {}
        for number, names in enumerate(self._names):
            file = f"model-{number + 1:05}-of-{len(self._names):05}.safetensors"
            (self._partial / str(number)).rename(self._partial / file)
            files |= dict.fromkeys(names, file)
        index = {"metadata": {"total_size": self._bytes}, "weight_map": files}
        (self._partial / _INDEX).write_text(json.dumps(index, indent=2, sort_keys=True))

    def finish(self) -> None:
        self._write_settings()
        self._name_files()
        # The old weights go first and the new index comes last, so that no loader ever finds a mix of both.
        (self._folder / _INDEX).unlink(missing_ok=True)
        for old in list(self._folder.iterdir()):
            if _WEIGHTS.fullmatch(old.name):
                old.unlink()
        for new in sorted(self._partial.iterdir(), key=lambda path: path.name == _INDEX):
            new.replace(self._folder / new.name)

    def close(self) -> None:
        shutil.rmtree(self._partial, ignore_errors=True)
