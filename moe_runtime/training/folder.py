"""A run's output folder. Whatever must not be seen half written gets its name only when it is whole and on disk.

run.json                  the format's version, the settings, and digests of the model and the data
checkpoints/step-N/       a file of tensors from each rank, and their places and checksums in manifest.json
losses.jsonl, loss.png    a line for each step, and its plot
model/                    the export, with its files' checksums in export.json
"""

import contextlib
import fcntl
import itertools
import json
import os
import re
import uuid
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from datetime import date
from pathlib import Path
from typing import Any

from moe_runtime.training import files
from moe_runtime.training.manifest import Place, read_manifest, write_manifest
from moe_runtime.training.settings import Settings

_EXPORTED = "export.json"
# Format 3 adds these to run.json. They are left out at their defaults, so that other runs stay in format 2.
_ADDED_SETTINGS = (
    *("weight_decay", "lr_scheduler_type", "decay_end", "eval_steps", "activation_checkpointing"),
    *("load_balancing", "packing", "lora", "lora_rank", "lora_alpha"),
)
_ADDED_FIELDS = ("eval_data", "eval_digest")


@dataclass(frozen=True)
class Origin:
    """What a run started from."""

    settings: Settings
    day: date
    model: str  # as it was typed, like `data`; only errors use them
    model_digest: str
    data: str
    data_digest: str
    run: str = field(default_factory=lambda: uuid.uuid4().hex)  # in each of its checkpoints too
    eval_data: str | None = None  # an absolute path, which a resumed run reads again
    eval_digest: str | None = None


def _write_origin(path: Path, origin: Origin) -> None:
    fields = {**asdict(origin), "day": str(origin.day)}
    version = 2
    for values, kind, added in (fields["settings"], Settings, _ADDED_SETTINGS), (fields, Origin, _ADDED_FIELDS):
        for name in added:
            if values[name] == getattr(kind, name):
                del values[name]
            else:
                version = 3
    files.write_record(path, fields, version)


def _is_entry(entry: Any) -> bool:
    return isinstance(entry, dict) and all(isinstance(entry.get(key), int | float) for key in ("step", "loss"))


def _exported_files(folder: Path) -> list[str]:
    """Those that are still as an export wrote them."""
    try:
        checksums = dict(files.read_record(folder / _EXPORTED)["files"])
    except (ValueError, KeyError, TypeError):
        return []
    listed = [path for path in folder.iterdir() if path.name in checksums and path.is_file()]
    return [_EXPORTED, *(path.name for path in listed if files.file_checksum(path) == checksums[path.name])]


class RunFolder:
    """Changes nothing before `claim`, and then only makes the folder. One command at a time can have it."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().absolute()
        self.log, self.plot, self.export = self.path / "losses.jsonl", self.path / "loss.png", self.path / "model"
        self.adapter = self.path / "adapter"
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
        if self.path.exists() and not all(map(files.is_draft, self.path.iterdir())):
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
        fields = files.read_record(self._origin, (1, 2, 3))
        try:
            return Origin(Settings(**fields.pop("settings")), date.fromisoformat(fields.pop("day")), **fields)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{self._origin} is damaged, or another program's: {error!r}") from None

    def checkpoint(self, step: int) -> Path:
        return self._checkpoints / f"step-{step}"

    def _last_saved(self) -> int:
        matches = (re.fullmatch(r"step-([1-9][0-9]*)", path.name) for path in self._checkpoints.glob("*"))
        return max((int(match[1]) for match in matches if match), default=0)

    def latest(self) -> tuple[int, Path | None]:
        """The last saved step and its checkpoint, or 0 and None if the run has yet to save one."""
        if not self._origin.exists():
            return 0, None
        origin, step = self._read_origin(), self._last_saved()
        if not step:
            self._check_never_saved(origin.settings)
            return 0, None
        manifest = read_manifest(folder := self.checkpoint(step))
        if manifest.places is not None and (manifest.run, manifest.step) != (origin.run, step):
            owner = "this run" if manifest.run == origin.run else "another run"
            raise ValueError(
                f"the checkpoint {folder} holds step {manifest.step} of {owner}; move it out of the folder"
            )
        return step, folder

    def _check_never_saved(self, settings: Settings) -> None:
        signs = [path.name for path in (self.export, self.plot) if os.path.lexists(path)]
        if signs or any(entry["step"] > settings.save_every for entry in self.losses()):
            raise ValueError(
                f"{self._shown}, whose checkpoint is gone: {[*signs, self.log.name][0]} shows that one was saved. "
                "Put checkpoints/ back, or start a new run in another folder, from this one's model/ if it has one"
            )

    def losses(self) -> list[dict[str, Any]]:
        """The log's entries, without a line that a crash has torn."""
        entries = []
        for line in self.log.read_bytes().splitlines() if self.log.exists() else ():
            with contextlib.suppress(ValueError):
                entries.append(json.loads(line))
        return list(filter(_is_entry, entries))

    def begin(self, origin: Origin, done: int) -> None:
        """Stores the origin, and removes what an interrupted run wrote after its checkpoint at step `done`."""
        for folder in (self.path, self._checkpoints):
            files.remove_drafts(folder)
        with files.replacing(self._origin) as draft:
            _write_origin(draft, origin)
        self._write_log([entry for entry in self.losses() if entry["step"] <= done])

    def amend(self, step: int, fields: dict[str, Any]) -> None:
        """Adds to a step's entry in the log."""
        self._write_log([entry | fields if entry["step"] == step else entry for entry in self.losses()])

    def _write_log(self, entries: list[dict[str, Any]]) -> None:
        with files.replacing(self.log) as draft:
            draft.write_text("".join(json.dumps(entry) + "\n" for entry in entries))

    def append(self, entry: dict[str, Any]) -> None:
        with self.log.open("a") as file:
            file.write(json.dumps(entry) + "\n")

    def save(self, origin: Origin, step: int, write: Callable[[Path], dict[str, Place]]) -> None:
        """`write` puts this step's tensors in a folder. The checkpoint before is removed once this one is whole."""
        self._checkpoints.mkdir(exist_ok=True)
        before = self.checkpoint(self._last_saved())  # any older one is there because the user has put it there
        files.sync(self.log)
        files.sync(self.path)
        with files.replacing(self.checkpoint(step)) as draft:
            draft.mkdir()
            write_manifest(draft, origin.run, step, write(draft))
        with contextlib.suppress(ValueError):  # there is none, or nothing says any more which files are its own
            files.discard(before, read_manifest(before).files)

    @contextlib.contextmanager
    def exporting(self, target: Path, on_kept: Callable[[Path], object]) -> Iterator[Path]:
        """Yields a folder that becomes `target`, model/ or adapter/, if the block succeeds.

        What the user has put in the old one moves into it. A file that would replace or add to the new weights and
        settings stays in a folder beside it, which `on_kept` is told.
        """
        names = (self.path / f"{target.name}-kept-{number}" for number in itertools.count(1))
        old = next(path for path in names if not os.path.lexists(path))
        with files.drafting(target) as draft:
            draft.mkdir()
            yield draft
            checksums = {path.name: files.file_checksum(path) for path in sorted(draft.iterdir()) if path.is_file()}
            files.write_record(draft / _EXPORTED, {"files": checksums})
            files.sync_all(draft)
            if os.path.lexists(target):
                target.rename(old)
            draft.rename(target)
            files.sync(self.path)
        if old.is_dir() and not old.is_symlink():
            ours = _exported_files(old)
            for path in list(old.iterdir()):
                is_free = not os.path.lexists(target / path.name) and not path.match("model*.safetensors*")
                if is_free and path.name not in ours:
                    path.rename(target / path.name)
            files.discard(old, ours)
        if os.path.lexists(old):
            on_kept(old)
