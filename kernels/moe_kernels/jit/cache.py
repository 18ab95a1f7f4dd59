"""The on-disk cache of compiled kernels.

An entry is a SHA-256 digest of its key and binary, followed by the binary, and is renamed into place when whole.
Processes that race each build the same bytes and the last rename wins, so there is no lock for a dead or stopped rank
to hold. An entry is code that this process will run, so it is loaded only if no other user can have written it.
"""

import contextlib
import hashlib
import os
import stat
import uuid
import warnings
from collections.abc import Callable
from pathlib import Path

_DIGEST_BYTES = 32


def folder() -> Path:
    if chosen := os.environ.get("MOE_RUNTIME_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "moe-runtime"


def _digest(key: str, binary: bytes) -> bytes:
    """With the key, since whoever can write to the folder can rename an entry."""
    return hashlib.sha256(key.encode() + b"\0" + binary).digest()


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK, 0o600)  # a pipe in an entry's place must not hold the process


def _read(path: Path) -> bytes:
    """Nothing, unless the file is this user's or root's, and only its owner may write to it."""
    with open(path, "rb", opener=_open_privately) as file:
        state = os.fstat(file.fileno())
        if stat.S_ISREG(state.st_mode) and state.st_uid in (os.geteuid(), 0) and not state.st_mode & 0o022:
            return file.read()
    warnings.warn(
        f"another user may have written to the kernel cache in {path.parent}, so the kernels are compiled anew; "
        "set MOE_RUNTIME_CACHE to a folder of your own",
        stacklevel=1,
    )
    return b""


def _make_folder(path: Path) -> None:
    """A folder that the user has chosen and made keeps its permissions."""
    if not path.parent.exists():
        _make_folder(path.parent)
    path.mkdir(mode=0o700, exist_ok=True)
    if path == folder() and not os.environ.get("MOE_RUNTIME_CACHE"):
        with contextlib.suppress(OSError):
            path.chmod(0o700)


def get_or_build(key: str, build: Callable[[], bytes]) -> bytes:
    """The entry called `key`. A missing, damaged or foreign one is built and, where the disk allows, stored."""
    path = folder() / f"{key}.bin"
    with contextlib.suppress(OSError):
        entry = _read(path)
        if _digest(key, entry[_DIGEST_BYTES:]) == entry[:_DIGEST_BYTES]:
            return entry[_DIGEST_BYTES:]
    binary = build()
    draft = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        _make_folder(path.parent)
        with open(draft, "xb", opener=_open_privately) as file:
            file.write(_digest(key, binary) + binary)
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
