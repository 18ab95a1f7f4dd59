"""What a checkpoint's folder has to hold: `manifest.json` says it, and in format 1 `sizes.json` did."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from moe_runtime.training.files import is_plain_name, read_record, write_record

_MANIFEST, _SIZES = "manifest.json", "sizes.json"


class Place(NamedTuple):
    """Where a tensor's bytes are: FP32, little-endian and row by row."""

    file: str
    offset: int
    shape: list[int]
    crc32: int


class Manifest(NamedTuple):
    sizes: dict[str, int]  # of each file but the manifest itself
    places: dict[str, Place] | None = None  # these three are None in format 1
    run: str | None = None
    step: int | None = None

    @property
    def files(self) -> list[str]:
        return [*self.sizes, _SIZES if self.places is None else _MANIFEST]


def damaged(folder: Path, how: str) -> ValueError:
    return ValueError(f"the checkpoint {folder} is damaged: {how}")


def write_manifest(folder: Path, run: str, step: int, places: dict[str, Place]) -> None:
    """Completes a checkpoint whose tensors every rank has written."""
    sizes = {name: (folder / name).stat().st_size for name in sorted({place.file for place in places.values()})}
    tensors = {name: place._asdict() for name, place in places.items()}
    write_record(folder / _MANIFEST, {"run": run, "step": step, "files": sizes, "tensors": tensors})


def _parse(folder: Path) -> Manifest:
    if (folder / _MANIFEST).exists():
        fields: Any = read_record(folder / _MANIFEST)
        places = {name: Place(**place) for name, place in fields["tensors"].items()}
        return Manifest(dict(fields["files"]), places, fields["run"], fields["step"])
    if not (folder / _SIZES).exists():
        raise damaged(folder, f"{_MANIFEST} is missing")
    try:
        return Manifest(dict(json.loads((folder / _SIZES).read_bytes())))
    except (OSError, ValueError, RecursionError):
        raise damaged(folder, f"its {_SIZES} cannot be read") from None


def read_manifest(folder: Path) -> Manifest:
    """Raises unless each file is there, at its size. A tensor's checksum is compared when the tensor is read."""
    try:
        manifest = _parse(folder)
    except (KeyError, TypeError, AttributeError) as error:
        raise damaged(folder, f"its list of files cannot be read: {error!r}") from None
    for name, size in manifest.sizes.items():
        found = (folder / name).stat().st_size if is_plain_name(name) and (folder / name).is_file() else None
        if found is None or found != size:
            state = "is missing" if found is None else f"has {found} bytes"
            raise damaged(folder, f"{name} {state}; it was saved with {size} bytes")
    return manifest
