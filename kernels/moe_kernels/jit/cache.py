"""The on-disk cache of compiled kernels.

An entry is a SHA-256 digest followed by the binary, renamed into place when whole. Processes that race each
build the same bytes and the last rename wins, so there is no lock for a dead or stopped rank to hold.
"""

import contextlib
import hashlib
import os
import uuid
import warnings
from collections.abc import Callable
from pathlib import Path

_DIGEST_BYTES = 32


def folder() -> Path:
    if chosen := os.environ.get("MOE_RUNTIME_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "moe-runtime"


def get_or_build(key: str, build: Callable[[], bytes]) -> bytes:
    """The entry called `key`. A missing or damaged one is built and, where the disk allows, stored."""
    path = folder() / f"{key}.bin"
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if hashlib.sha256(entry[_DIGEST_BYTES:]).digest() == entry[:_DIGEST_BYTES]:
            return entry[_DIGEST_BYTES:]
    binary = build()
    draft = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(hashlib.sha256(binary).digest() + binary)
        draft.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        warnings.warn(
            f"cannot write the kernel cache in {path.parent} ({error.strerror}), so each process compiles anew; "
            "set MOE_RUNTIME_CACHE to a writable folder",
            stacklevel=1,
        )
    return binary
