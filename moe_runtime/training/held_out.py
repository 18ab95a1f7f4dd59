"""The file that a run only measures its loss on: which one it is, and that it stays the same."""

from dataclasses import replace
from pathlib import Path

from moe_runtime.training.data import Sequence, digest
from moe_runtime.training.folder import Origin


def held_out_file(named: Path | None, stored: Origin | None, has_interval: bool) -> Path | None:
    """The one that the command names, or else the one that the run has."""
    if named is not None:
        return named.expanduser()
    if stored and stored.eval_data:
        if not (path := Path(stored.eval_data)).exists():
            raise ValueError(f"the run's held-out file {path} is gone; put it back, or give its path as --eval-data")
        return path
    if has_interval:
        raise ValueError("--eval-steps was given without --eval-data; name the file to evaluate")
    return None


def with_held_out(origin: Origin, path: Path, sequences: list[Sequence]) -> Origin:
    """A run may gain a held-out file. It may not change it, or its logged losses could not be compared."""
    if origin.eval_digest not in (None, found := digest(sequences)):
        raise ValueError(
            f"--eval-data is {str(path)!r}, whose tokens differ from those that the run was evaluated on "
            f"({origin.eval_data!r}); with --resume they must be the same"
        )
    return replace(origin, eval_data=str(path.absolute()), eval_digest=found)
