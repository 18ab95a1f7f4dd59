"""The tensors of a checkpoint: their names, and how they are written and read.

Each trained parameter has `weights/NAME`, `exp_avg/NAME` and `exp_avg_sq/NAME` in FP32, under the name that
transformers gives it. Each expert is a tensor of its own, `.../NAME/EXPERT`, so any placement can read it. Its
layout is that of `Experts` in every family: a row for each output, and the gate's rows first.
"""

import os
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor, nn

from moe_runtime.models.model_experts import form_of
from moe_runtime.models.parallelize import experts_modules
from moe_runtime.models.saving.header import header_bytes
from moe_runtime.training.format_1 import Format1Reader
from moe_runtime.training.manifest import Manifest, Place, damaged, read_manifest

_READERS = 4  # threads, so that one tensor's checksum overlaps the next one's reading


def stacked_weights(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """For each [E, ...] parameter of a model that is not yet parallelized: its module, and its name in `Experts`."""
    modules = set(experts_modules(model))
    named = [(name, module) for name, module in model.named_modules() if module in modules]
    return {f"{name}.{own}": (module, part) for name, module in named for own, part in form_of(module).masters.items()}


def entries(kind: str, name: str, tensor: Tensor, experts: Iterable[int] | None) -> dict[str, Tensor]:
    """Views of one tensor under their names in a checkpoint. `experts` are the ids along its first dimension."""
    if experts is None:
        return {f"{kind}/{name}": tensor.detach()}
    return {f"{kind}/{name}/{expert}": tensor.detach()[index] for index, expert in enumerate(experts)}


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.reshape(-1).view(torch.uint8).numpy().data


def _header(tensors: dict[str, Tensor]) -> bytes:
    fields, end = {}, 0
    for name, tensor in tensors.items():
        start, end = end, end + 4 * tensor.numel()
        fields[name] = {"dtype": "F32", "shape": list(tensor.shape), "data_offsets": [start, end]}
    return header_bytes(fields)


def save(tensors: dict[str, Tensor], folder: Path, rank: int) -> dict[str, Place]:
    """Writes one rank's file, and returns its part of the manifest. It needs no other rank."""
    path, places = folder / f"rank-{rank}.safetensors", {}
    if not tensors:
        return {}
    try:
        with path.open("wb") as file, ThreadPoolExecutor(1) as pool:
            file.write(_header(tensors))
            for name, tensor in tensors.items():
                data, offset = _bytes_of(tensor.to("cpu", torch.float32).contiguous()), file.tell()
                checksum = pool.submit(zlib.crc32, data)
                file.write(data)
                places[name] = Place(path.name, offset, list(tensor.shape), checksum.result())
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise RuntimeError(f"the checkpoint could not be written to {folder.parent}: {error}") from error
    return places


class _Reader:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._folder, self._sizes, self._places = folder, manifest.sizes, manifest.places or {}

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def read(self, name: str) -> Tensor:
        path, offset, shape, checksum = self._places[name]
        try:
            if offset + torch.empty(shape, dtype=torch.float32, device="meta").nbytes > self._sizes[path]:
                raise ValueError("it ends after the file")
            tensor = torch.empty(shape, dtype=torch.float32, device="cpu")
            with (self._folder / path).open("rb") as file:
                file.seek(offset)
                file.readinto(data := _bytes_of(tensor))
        except (OSError, ValueError, KeyError, TypeError, RuntimeError) as error:
            raise damaged(self._folder, f"{name} in {path} cannot be read: {error}") from None
        if zlib.crc32(data) != checksum:
            raise damaged(self._folder, f"{name} in {path} fails its checksum")
        return tensor


def load(tensors: dict[str, Tensor], folder: Path) -> None:
    """Fills the tensors in place, whatever their dtype, from bytes that pass a checksum. It needs no other rank."""
    manifest = read_manifest(folder)
    reader = Format1Reader(folder, manifest.sizes) if manifest.places is None else _Reader(folder, manifest)
    if missing := next((name for name in tensors if name not in reader), None):
        raise damaged(folder, f"it lacks the tensor {missing}")

    def fill(name: str) -> None:
        if (stored := reader.read(name)).shape != (shape := tensors[name].shape):
            raise damaged(folder, f"{name} has shape {list(stored.shape)}; the model's has {list(shape)}")
        tensors[name].copy_(stored)

    with ThreadPoolExecutor(_READERS) as pool:
        list(pool.map(fill, tensors))
