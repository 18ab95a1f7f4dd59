"""How a run's files reach the disk, and leave it: whole or not at all, and never with a file of the user's."""

import contextlib
import json
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

FORMAT = 2
_DRAFT = re.compile(r"\.unfinished-[0-9a-f]{32}(\.\w+)?")


def is_plain_name(name: Any) -> bool:
    """Whether a name that a file gives stays within that file's folder."""
    return isinstance(name, str) and name not in ("", ".", "..") and "/" not in name and "\0" not in name


def _checksum(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())


def write_record(path: Path, fields: dict[str, Any], version: int = FORMAT) -> None:
    """A JSON object with the format's version and a checksum of its fields."""
    fields = {"format": version, **fields}
    path.write_text(json.dumps({**fields, "checksum": _checksum(fields)}, indent=1) + "\n")


def read_record(path: Path, formats: tuple[int, ...] = (FORMAT,)) -> dict[str, Any]:
    """The fields, without the version and the checksum. Format 1 has no checksum."""
    try:
        fields = json.loads(path.read_bytes())
        version, checksum = fields["format"], fields.pop("checksum", None)
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"{path} is damaged, or another program's: {type(error).__name__}: {error}") from None
    if version not in formats:
        raise ValueError(
            f"{path} has format {version!r}; this release reads formats up to {max(formats)}, "
            "so resume with the release that wrote it"
        )
    if checksum != (None if version == 1 else _checksum(fields)):
        raise ValueError(f"{path} is damaged, or was edited: it fails its checksum")
    del fields["format"]
    return fields


def file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while part := file.read(1 << 22):
            checksum = zlib.crc32(part, checksum)
    return checksum


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def is_draft(path: Path) -> bool:
    return _DRAFT.fullmatch(path.name) is not None


def _draft_beside(path: Path) -> Path:
    # The name is new each time, because a rank of a killed run may still be writing to the last one.
    return path.with_name(f".unfinished-{uuid.uuid4().hex}{path.suffix}")


def _remove(draft: Path) -> None:
    if draft.is_dir() and not draft.is_symlink():
        shutil.rmtree(draft, ignore_errors=True)
    else:
        draft.unlink(missing_ok=True)


def remove_drafts(folder: Path) -> None:
    for path in list(filter(is_draft, folder.glob("*"))):
        _remove(path)


@contextlib.contextmanager
def drafting(target: Path) -> Iterator[Path]:
    """Yields a path at which to write a file or a folder. What is still there after the block is removed."""
    draft = _draft_beside(target)
    try:
        yield draft
    finally:
        _remove(draft)


def sync_all(draft: Path) -> None:
    for path in (*draft.rglob("*"), draft):
        sync(path)


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """As `drafting`, and the draft becomes `target` if the block succeeds. It never replaces a folder's contents."""
    with drafting(target) as draft:
        yield draft
        sync_all(draft)
        draft.replace(target)
        sync(target.parent)


def discard(folder: Path, ours: list[str]) -> None:
    """Removes the files of these names, and the folder if it has no others. A link goes without what it points to."""
    present = set(os.listdir(folder))
    if folder.is_symlink() or present.issubset(ours):
        _remove(folder.rename(_draft_beside(folder)))  # so that a kill leaves no part of it under its name
    else:
        for name in present.intersection(ours):
            (folder / name).unlink()
