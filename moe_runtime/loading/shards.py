"""A checkpoint's tensors by name, from safetensors files in a folder or on the hub."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from safetensors import SafetensorError, safe_open
from torch import Tensor

_MAPPED_BYTES = 1 << 20  # after which a file is mapped anew, so that what has been read does not stay in this process
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


class Shards:
    """`folder` has at least the small files. With `hub_name` it is a snapshot, whose shards come when needed."""

    def __init__(self, folder: Path, hub_name: str | None) -> None:
        self._folder, self._hub_name = folder, hub_name
        self._mapped: tuple[str, Any] | None = None
        self._read_bytes = 0
        self._headers: dict[str, dict[str, tuple[tuple[int, ...], str]]] = {}  # by file: shapes and dtypes
        if (folder / _INDEX).is_file() and not (folder / _SINGLE).is_file():
            self._files = self._read_index()
        elif hub_name or (folder / _SINGLE).is_file():
            with self._opened(_SINGLE, "the weights") as file:
                self._files = dict.fromkeys(file.keys(), _SINGLE)
        else:
            raise ValueError(f"{folder} has neither {_SINGLE} nor {_INDEX}; weights in other formats are not read")

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._header(name)[0]

    def dtype(self, name: str) -> str:
        """As safetensors spells it, such as "BF16"."""
        return self._header(name)[1]

    def read(self, name: str, index: int | None = None) -> Tensor:
        """The tensor, or one entry along its first axis."""
        with self._slice(name) as part:
            if (dtype := part.get_dtype()).startswith(("F4", "F6")):  # safetensors cannot slice them
                raise ValueError(f"{name} has dtype {dtype}; values of less than a byte must be packed into integers")
            tensor = part[... if index is None else index]
        self._read_bytes += tensor.nbytes
        return tensor

    def _header(self, name: str) -> tuple[tuple[int, ...], str]:
        if (file := self._files.get(name)) and file not in self._headers:
            with self._opened(file, name) as opened:
                parts = ((key, opened.get_slice(key)) for key in opened.keys())  # noqa: SIM118, it is no dict
                self._headers[file] = {key: (tuple(part.get_shape()), part.get_dtype()) for key, part in parts}
        if not file or name not in self._headers[file]:
            raise ValueError(f"the checkpoint in {self._folder} lacks the tensor {name}")
        return self._headers[file][name]

    def _read_index(self) -> dict[str, str]:
        try:
            files = dict(json.loads((self._folder / _INDEX).read_text("utf-8-sig"))["weight_map"])
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{self._folder / _INDEX} has no readable weight_map: {error!r}") from error
        for file in files.values():
            if not isinstance(file, str) or Path(file).name != file or not file.endswith(".safetensors"):
                raise ValueError(f"{self._folder / _INDEX} names {file!r}; it must name safetensors files beside it")
        return files

    @contextmanager
    def _slice(self, name: str) -> Iterator[Any]:
        if name not in self._files:
            raise ValueError(f"the checkpoint in {self._folder} lacks the tensor {name}")
        with self._opened(self._files[name], name) as file:
            yield file.get_slice(name)

    @contextmanager
    def _opened(self, file: str, wanted: str) -> Iterator[Any]:
        path = self._folder / file
        if self._hub_name and not path.is_file():
            try:
                path = Path(hf_hub_download(self._hub_name, file, revision=self._folder.name))
            except Exception as error:  # the hub's client raises its HTTP library's errors too
                cause = str(error).strip().partition("\n")[0]
                raise ValueError(
                    f"{file} of {self._hub_name}, with {wanted}, could not be downloaded: {cause}"
                ) from error
        try:
            if self._mapped is None or self._mapped[0] != file or self._read_bytes > _MAPPED_BYTES:
                self._mapped = None
                self._mapped, self._read_bytes = (file, safe_open(path, "pt")), 0
            yield self._mapped[1]
        except (SafetensorError, OSError) as error:
            raise ValueError(
                f"{wanted} cannot be read from {path}, which is missing, cut short or damaged: {error}"
            ) from error
