"""Reads the checkpoints of format 1, which `torch.distributed.checkpoint` wrote, and runs no code of theirs.

`.metadata` is a pickle that says where each tensor lies. There it is a zip archive as `torch.save` writes them, with a
pickle for its shape, and with a CRC-32 for each member that torch does not compare and `zipfile` does.
"""

import contextlib
import io
import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moe_runtime.training.manifest import damaged


class _Inert:
    """Stands for every class and function that a pickle names, and only keeps what it is given."""

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return type(name, (_Inert,), {})  # a new one each time, as a pickle can set attributes of what it names

    def persistent_load(self, key: Any) -> Any:
        return key


def _unpickle(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()


class Format1Reader:
    def __init__(self, folder: Path, sizes: dict[str, int]) -> None:
        self._folder = folder
        with self._reading(".metadata"):
            entries = _unpickle((folder / ".metadata").read_bytes()).state["storage_data"].items()
            self._places = {
                index.state["fqn"]: tuple(place.state[key] for key in ("relative_path", "offset", "length"))
                for index, place in entries
            }
            # The pickle has no checksum. Archives that fill the files exactly show that no place has shifted.
            ends = {name: 0 for name in sizes if name != ".metadata"}
            for file, offset, length in sorted(self._places.values()):
                if ends[file] != offset:
                    raise ValueError(f"it has no tensor at byte {ends[file]} of {file}")
                ends[file] += length
            if any(end != sizes[file] for file, end in ends.items()):
                raise ValueError("its tensors do not fill the files")

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def read(self, name: str) -> Tensor:
        path, offset, length = self._places[name]
        with self._reading(f"{name} in {path}"), (self._folder / path).open("rb") as file:
            file.seek(offset)
            archive = zipfile.ZipFile(io.BytesIO(file.read(length)))
            if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
                raise ValueError("it is compressed")
            (_, kind, key, *_), start, shape, strides, *_ = _unpickle(archive.read("archive/data.pkl")).args
            if kind.__name__ != "FloatStorage":
                raise ValueError(f"it is a {kind.__name__}")
            values = torch.frombuffer(bytearray(archive.read(f"archive/data/{key}")), dtype=torch.float32)
            return values.as_strided(shape, strides, start)

    @contextlib.contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except zipfile.BadZipFile as error:
            raise damaged(self._folder, f"{what} fails its checksum: {error}") from None
        except Exception as error:  # a damaged pickle may raise anything
            raise damaged(self._folder, f"{what} cannot be read: {type(error).__name__}: {error}") from None
