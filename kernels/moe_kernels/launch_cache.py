"""The launch cache. Checking a call's arguments and packing them takes several times as long as its launches.

A launch depends only on the call's options and on where its tensors lie. So a call that matches an earlier one in
these replays that one's launches, and skips the rest. No tensor is kept alive.

    call = CachedCall(options, fixed, moving)
    if not call.replay():
        with call.recording():
            ...  # check the arguments, and launch
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

_MOST_ENTRIES = 16384

Entry = TypeVar("Entry")


@dataclass
class Recording:
    """The launches of one call."""

    device: Any = None  # the `jit.launch.Device` that made them
    launches: list[tuple[Any, ...]] = field(default_factory=list)  # `Device.launch`'s arguments
    replayable: bool = True  # the launches did all of the work, and only on memory that outlives the call
    moving: Sequence[int] = ()  # where the moving tensors were
    replay: Callable[[Sequence[int]], None] | None = None  # made at the first hit, as most prefill calls get none


current: ContextVar[Recording | None] = ContextVar("recording", default=None)


def mark_not_replayable() -> None:
    """Code that a recorded call can reach calls this when it allocates a tensor, or has PyTorch work on one."""
    if recording := current.get():
        recording.replayable = False


class Scratch(Protocol):
    """A block of memory from which a call takes its intermediate buffers."""

    identity: tuple[int, int]  # its address and size
    nbytes: int
    peak: int  # what the call has needed. Whatever exceeds `nbytes` came from torch's allocator.


@dataclass
class _Signature:
    """What is known about the calls that have the same options, and tensors of the same shapes, strides and types."""

    recordings: dict[Hashable, Recording] = field(default_factory=dict)  # by the addresses of their fixed memory
    scratch_bytes: int = 0
    output: tuple[torch.Size, torch.dtype, torch.device] | None = None


_signatures: dict[Hashable, _Signature] = {}
_entries = 0


def clear() -> None:
    global _entries
    _signatures.clear()
    _entries = 0


def _store(table: dict[Hashable, Entry], key: Hashable, entry: Entry) -> Entry:
    global _entries
    if _entries >= _MOST_ENTRIES:
        clear()
    _entries += 1
    table[key] = entry
    return entry


def recordings() -> list[Recording]:
    """All that can be replayed."""
    return [recording for signature in _signatures.values() for recording in signature.recordings.values()]


class CachedCall:
    """One call, whose arguments need not be checked yet: if they are not tensors, it never matches another.

    Args:
        options: All that the checks and the launches depend on, beside the tensors.
        fixed: Tensors, tuples of tensors or None. A replay needs them at the same addresses.
        moving: Tensors that may lie anywhere. The launches have to read their plain addresses: no TMA descriptor may
            describe one, and no view that starts inside one may be passed.
    """

    __slots__ = ("_fixed", "_key", "_moving", "signature")

    def __init__(self, options: Hashable, fixed: Iterable[Any], moving: Sequence[Any] = ()) -> None:
        forms: list[Any] = [options]
        addresses: list[int] = []
        try:
            for item in fixed:
                if isinstance(item, tuple):
                    forms.append(len(item))
                    for tensor in item:
                        forms += tensor.shape, tensor.stride(), tensor.dtype
                        addresses.append(tensor.data_ptr())  # which also tells the device
                elif item is None:
                    forms.append(None)
                else:
                    forms += item.shape, item.stride(), item.dtype
                    addresses.append(item.data_ptr())
            for tensor in moving:
                forms += tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device()
            self._moving = [*map(Tensor.data_ptr, moving)]
            self._key: Hashable = tuple(forms)
            self.signature = _signatures.get(self._key)
        except (AttributeError, TypeError, RuntimeError):  # the call's checks say what is wrong
            self._key = self.signature = None
        self._fixed = addresses

    @property
    def scratch_bytes(self) -> int:
        """Enough for the last call of this signature, or 0."""
        return self.signature.scratch_bytes if self.signature else 0

    def replay(self, memory: Hashable = None) -> bool:
        """Launches what a matching call has launched, if there was one. `memory` is `Scratch.identity`."""
        recording = self.signature.recordings.get((memory, *self._fixed)) if self.signature else None
        if recording is None:
            return False
        if recording.replay is None:
            from moe_kernels.jit.replay import Replay

            recording.replay = Replay(recording)
        recording.replay(self._moving)
        return True

    @contextmanager
    def recording(self, scratch: Scratch | None = None) -> Iterator[None]:
        """Remembers the launches that are made inside, if they can stand for all of the work."""
        token = current.set(recording := Recording())
        try:
            yield
        finally:
            current.reset(token)
        if self._key is None or not recording.launches:
            return
        signature = self.signature = _signatures.get(self._key) or _store(_signatures, self._key, _Signature())
        if scratch is not None:
            signature.scratch_bytes = max(scratch.peak, scratch.nbytes)
        # A replay finds the moving tensors by their addresses.
        can_move = all(self._moving) and len({*self._moving} - {*self._fixed}) == len(self._moving)
        if recording.replayable and can_move and (scratch is None or scratch.peak <= scratch.nbytes):
            recording.moving = self._moving
            _store(signature.recordings, (scratch.identity if scratch else None, *self._fixed), recording)

    def replay_into(self, out: Tensor | None) -> Tensor | None:
        """For a call with an optional output, which is one of its fixed tensors. Returns the output, or None."""
        if out is None:
            if self.signature is None or self.signature.output is None:
                return None
            shape, dtype, device = self.signature.output
            out = torch.empty(shape, dtype=dtype, device=device)
            self._fixed.append(out.data_ptr())
            found = self.replay()
            self._fixed.pop()
            return out if found else None
        return out if self.replay() else None

    @contextmanager
    def recording_into(self, out: Tensor, is_new: bool) -> Iterator[None]:
        """As `recording`, for `replay_into`. `is_new` says that the caller gave no output."""
        if is_new:
            self._fixed.append(out.data_ptr())
        with self.recording():
            yield
        if is_new and self.signature:
            self.signature.output = out.shape, out.dtype, out.device
