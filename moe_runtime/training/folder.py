"""A run's output folder. Whatever must not be seen half written gets its name only when it is whole and on disk.

run.json                  the format's version, the settings, and digests of the model and the data
checkpoints/step-N/       torch.distributed.checkpoint's files, and their sizes in sizes.json
losses.jsonl, loss.png    a line for each step, and its plot
model/                    the export
"""

import contextlib
import fcntl
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from datetime import date
from pathlib import Path
from typing import Any

from moe_runtime.training.settings import Settings

FORMAT = 1
_UNFINISHED = ".unfinished-"


@dataclass(frozen=True)
class Origin:
    """What a run started from."""

    settings: Settings
    day: date
    model: str  # as it was typed, like `data`; only errors use them
    model_digest: str
    data: str
    data_digest: str


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in sorted(folder.iterdir())}


class RunFolder:
    """Changes nothing before `claim`, and then only makes the folder. One command at a time can have it."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().absolute()
        self.log, self.plot, self.export = self.path / "losses.jsonl", self.path / "loss.png", self.path / "model"
        self._origin, self._checkpoints = self.path / "run.json", self.path / "checkpoints"
        self._shown = f"--output is {str(path)!r}"
        self._lock: int | None = None

    def open(self, resume: bool) -> Origin | None:
        """The stored run's origin, or None for a new run."""
        if os.path.lexists(self.path):
            if not self.path.is_dir():
                raise ValueError(f"{self._shown}, which is no folder; it must be a new or empty one")
            self._take_lock()
        if self._origin.exists():
            if not resume:
                raise ValueError(f"{self._shown}, which holds a run; add --resume to go on, or name another folder")
            return self._read_origin()
        if resume:
            raise ValueError(f"{self._shown}, which has no run.json, so no run to resume; start one without --resume")
        if self.path.exists() and any(not name.startswith(_UNFINISHED) for name in os.listdir(self.path)):
            raise ValueError(f"{self._shown}, which is not empty; it must be a new or empty folder")
        return None

    def claim(self) -> None:
        if self._lock is None:
            try:
                self.path.mkdir(parents=True)
            except OSError as error:
                raise ValueError(f"{self._shown}, which cannot be made: {error.strerror}") from None
            self._take_lock()
        if not os.access(self.path, os.W_OK):
            raise ValueError(f"{self._shown}, which is not writable; it must be")

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _take_lock(self) -> None:
        self._lock = os.open(self.path, os.O_RDONLY)
        with contextlib.suppress(OSError):  # some network file systems lock no folders
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(f"{self._shown}, which another run is using; wait for it to end") from None

    def _read_origin(self) -> Origin:
        try:
            fields = json.loads(self._origin.read_bytes())
            if (version := fields.pop("format")) == FORMAT:
                return Origin(Settings(**fields.pop("settings")), date.fromisoformat(fields.pop("day")), **fields)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{self._origin} is damaged, or another program's: {error!r}") from None
        raise ValueError(
            f"{self._shown}, whose run has format {version!r}; this release reads format {FORMAT}, "
            "so resume with the release that wrote it"
        )

    def checkpoint(self, step: int) -> Path:
        return self._checkpoints / f"step-{step}"

    def _saved(self) -> dict[int, Path]:
        matches = {path: re.fullmatch(r"step-([1-9][0-9]*)", path.name) for path in self._checkpoints.glob("*")}
        return {int(match[1]): path for path, match in matches.items() if match}

    def latest(self) -> tuple[int, Path | None]:
        """The last saved step and its checkpoint, or 0 and None."""
        if not (saved := self._saved()):
            return 0, None
        step, folder = max(saved.items())
        found, damaged = _sizes(folder), f"the checkpoint {folder} is damaged"
        try:
            expected = dict(json.loads((folder / "sizes.json").read_bytes()))
        except (OSError, ValueError, TypeError):
            raise ValueError(f"{damaged}: its sizes.json cannot be read") from None
        for name, size in expected.items():
            if found.get(name) != size:
                state = f"has {found[name]} bytes" if name in found else "is missing"
                raise ValueError(f"{damaged}: {name} {state}; it was saved with {size} bytes")
        return step, folder

    def _unfinished(self, beside: Path) -> Path:
        # The name is new each time, because a rank of a killed run may still be writing to the last one.
        return beside.with_name(f"{_UNFINISHED}{uuid.uuid4().hex}{beside.suffix}")

    def _discard(self, folder: Path) -> None:
        _remove(folder.rename(self._unfinished(folder)))

    @contextlib.contextmanager
    def replacing(self, target: Path) -> Iterator[Path]:
        """Yields a path at which to write a file or a folder. It becomes `target` if the block succeeds."""
        draft = self._unfinished(target)
        try:
            yield draft
            for path in (*draft.rglob("*"), draft):
                _sync(path)
            if target.is_dir():
                self._discard(target)
            draft.replace(target)
            _sync(target.parent)
        finally:
            _remove(draft)

    def losses(self) -> list[dict[str, Any]]:
        """The log's entries, without a line that a crash has torn."""
        entries = []
        for line in self.log.read_bytes().splitlines() if self.log.exists() else ():
            with contextlib.suppress(ValueError):
                entries.append(json.loads(line))
        return [entry for entry in entries if isinstance(entry, dict) and {"step", "loss"} <= entry.keys()]

    def begin(self, origin: Origin, done: int) -> None:
        """Stores the origin, and removes what an interrupted run wrote after its checkpoint at step `done`."""
        for folder in (self.path, self._checkpoints):
            for path in list(folder.glob(f"{_UNFINISHED}*")):
                _remove(path)
        with self.replacing(self._origin) as draft:
            draft.write_text(json.dumps({"format": FORMAT, **asdict(origin), "day": str(origin.day)}, indent=1) + "\n")
        with self.replacing(self.log) as draft:
            draft.write_text("".join(json.dumps(entry) + "\n" for entry in self.losses() if entry["step"] <= done))

    def append(self, entry: dict[str, Any]) -> None:
        with self.log.open("a") as file:
            file.write(json.dumps(entry) + "\n")

    @contextlib.contextmanager
    def saving(self, step: int) -> Iterator[Path]:
        """Yields a folder for this step's checkpoint. The one before is removed once this one is whole."""
        self._checkpoints.mkdir(exist_ok=True)
        earlier = self._saved()
        _sync(self.log)
        _sync(self.path)
        with self.replacing(self.checkpoint(step)) as draft:
            draft.mkdir()
            yield draft
            (draft / "sizes.json").write_text(json.dumps(_sizes(draft), indent=1) + "\n")
        for folder in earlier.values():
            self._discard(folder)
