"""The launch cache. Checking a call's arguments and packing them takes several times as long as its launches.

A launch depends only on the call's options and on where its tensors lie. So a call that matches an earlier one in
these replays that one's launches, and skips the rest. No tensor is kept alive. What is no launch of ours, such as a
collective, can be repeated between them as a `host_step`.

    call = CachedCall(key_of(options, fixed), moving)
    if not call.replay():
        with call.recording():
            ...  # check the arguments, and launch
"""

import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

_MOST_ENTRIES = 16384
_NOT_TENSORS = AttributeError, TypeError, ValueError, RuntimeError  # the call's own checks say what is wrong

Entry = TypeVar("Entry")
Key = tuple[Any, ...]  # its only integers are addresses and devices. An address tells its device.


@dataclass
class Recording:
    """The launches of one call."""

    device: Any = None  # the `jit.launch.Device` that made them
    launches: list[tuple[Any, ...]] = field(default_factory=list)  # `Device.launch`'s arguments
    replayable: bool = True  # the launches did all of the work, and only on memory that outlives the call
    moving: Sequence[int] = ()  # where the moving tensors were
    replay: Callable[[Sequence[int]], None] | None = None  # made at the first hit, as most prefill calls get none
    steps: list[tuple[int, Callable[[], object]]] = field(default_factory=list)  # each after so many launches
    owners: list[Any] = field(default_factory=list)  # whose tensors the steps hold; once stored, weak references


current: ContextVar[Recording | None] = ContextVar("recording", default=None)


def mark_not_replayable() -> None:
    """Code that a recorded call can reach calls this when it allocates a tensor, or has PyTorch work on one."""
    if recording := current.get():
        recording.replayable = False


def host_step(work: Callable[..., object], *args: Any) -> None:
    """Calls `work(*args)` now, and at the same point among the launches of each replay.

    It may run any PyTorch operation, but only on the call's scratch memory and on the tensors of the object that
    `steps_belong_to` names. The recording holds `args` until either of these is dropped, so they must refer to neither.
    """
    if (recording := current.get()) is None:
        work(*args)
        return
    token = current.set(None)
    try:
        work(*args)
    finally:
        current.reset(token)
    recording.steps.append((len(recording.launches), partial(work, *args)))


def steps_belong_to(owner: object) -> None:
    """The call that is being recorded is forgotten when this object is."""
    if recording := current.get():
        recording.owners.append(owner)


class Scratch(Protocol):
    """A block of memory from which a call takes its intermediate buffers."""

    identity: tuple[int, int]  # its address and size
    nbytes: int
    peak: int  # what the call has needed. Whatever exceeds `nbytes` came from torch's allocator.


@dataclass(slots=True)
class _Match:
    """What is known about the calls that match each other."""

    # By the memory that a call has taken for itself: its scratch memory, its new output, or None.
    recordings: dict[Hashable, Recording] = field(default_factory=dict)
    scratch_bytes: int = 0
    new_output: Callable[[], Tensor] | None = None


_matches: dict[Hashable, _Match] = {}
_scratch_bytes: dict[Hashable, int] = {}  # by a key without its addresses, so that one call measures it for many
_entries = 0


def clear() -> None:
    global _entries
    _matches.clear()
    _scratch_bytes.clear()
    _entries = 0


def _store(table: dict[Hashable, Entry], key: Hashable, entry: Entry) -> Entry:
    global _entries
    if _entries >= _MOST_ENTRIES:
        clear()
    _entries += key not in table
    table[key] = entry
    return entry


def recordings() -> list[Recording]:
    """All that can be replayed."""
    return [recording for match in _matches.values() for recording in match.recordings.values()]


def key_of(options: Hashable, fixed: Iterable[Any] = ()) -> Key:
    """The arguments need not be checked yet: if they are not tensors, the key is empty and matches nothing.

    Args:
        options: A tuple of all that the checks and the launches depend on, beside the tensors.
        fixed: Tensors, tuples of these, or None. A replay needs them at the same addresses.
    """
    key: list[Any] = [options]
    try:
        for item in fixed:
            if item is None:
                key.append(None)
            elif not isinstance(item, tuple):
                key += item.data_ptr(), item.shape, item.stride(), item.dtype
            elif len(item) == 2:
                a, b = item
                key += "2", a.data_ptr(), a.shape, a.stride(), a.dtype, b.data_ptr(), b.shape, b.stride(), b.dtype
            else:
                key.append(tuple([a is None or (a.data_ptr(), a.shape, a.stride(), a.dtype) for a in item]))
    except _NOT_TENSORS:
        return ()
    return tuple(key)


def replay_into(key: Key, out: Tensor | None) -> Tensor | None:
    """The replay of a GEMM, whose optional `out` is one of its fixed tensors. Returns the output, or None.

    It makes no `CachedCall`, which would add a twentieth to such a call's time.
    """
    try:
        match = _matches[key]
        recording = match.recordings[(out := match.new_output()).data_ptr() if match.new_output else None]
    except (KeyError, TypeError):
        return None
    (recording.replay or _prepare(recording))(())
    return out


class CachedCall:
    """One call.

    Args:
        key: From `key_of`.
        moving: Tensors that may lie anywhere. The launches have to read their plain addresses: no TMA descriptor may
            describe one, and no view that starts inside one may be passed.
        new: One more of those, which the call has made, and whose shape, strides and type follow from theirs.
    """

    __slots__ = ("_key", "_moving", "match")

    def __init__(self, key: Key, moving: Sequence[Any] = (), new: Tensor | None = None) -> None:
        self._moving = addresses = [] if new is None else [new.data_ptr()]
        try:
            for tensor in moving if key else ():
                key += tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device()
                addresses.append(tensor.data_ptr())
            self._key, self.match = key, _matches.get(key)
        except _NOT_TENSORS:
            self._key, self.match = (), None

    def _without_addresses(self) -> Hashable:
        return tuple([part for part in self._key if type(part) is not int])

    @property
    def scratch_bytes(self) -> int:
        """Enough for the last call with these options and shapes, or 0."""
        return self.match.scratch_bytes if self.match else _scratch_bytes.get(self._without_addresses(), 0)

    def replay(self, memory: Hashable = None) -> bool:
        """Launches what a matching call has launched, if there was one. `memory` is `Scratch.identity`."""
        if self.match is None or (recording := self.match.recordings.get(memory)) is None:
            return False
        (recording.replay or _prepare(recording))(self._moving)
        return True

    @contextmanager
    def recording(self, scratch: Scratch | None = None, new_output: Tensor | None = None) -> Iterator[None]:
        """Remembers the launches that are made inside, if they can stand for all of the work.

        `new_output` is for `replay_into`, where the caller has given no output.
        """
        token = current.set(recording := Recording(moving=self._moving))
        try:
            yield
        finally:
            current.reset(token)
        if not (self._key and (recording.launches or recording.steps) and recording.replayable):
            return
        match = self.match = self.match or _store(_matches, self._key, _Match())
        memory: Hashable = None
        if scratch is not None:
            memory, match.scratch_bytes = scratch.identity, max(scratch.peak, scratch.nbytes)
            if scratch.peak > scratch.nbytes:
                _store(_scratch_bytes, self._without_addresses(), scratch.peak)
                return
        elif (out := new_output) is not None:
            memory = out.data_ptr()
            match.new_output = partial(torch.empty, out.shape, dtype=out.dtype, device=out.device)
        # A replay finds the moving tensors by their addresses.
        if not self._moving or len({*self._moving} - {0, *self._key}) == len(self._moving):
            _store(match.recordings, memory, recording)
            owners = [*recording.owners, *filter(None, [scratch])] if recording.steps else []
            recording.owners = [weakref.ref(owner, partial(_forget, match, memory)) for owner in owners]


def _forget(match: _Match, memory: Hashable, _: object) -> None:
    match.recordings.pop(memory, None)


def _prepare(recording: Recording) -> Callable[[Sequence[int]], None]:
    from moe_kernels.jit.replay import replay_of

    recording.replay = replay = _with_steps(recording, replay_of) if recording.steps else replay_of(recording)
    return replay


def _with_steps(recording: Recording, replay_of: Callable[[Recording], Any]) -> Callable[[Sequence[int]], None]:
    parts: list[tuple[Any, Any]] = []  # the replay of some launches, and the step after them. Either may be None.
    start = 0
    for end, step in [*recording.steps, (len(recording.launches), None)]:
        launches = Recording(recording.device, recording.launches[start:end], moving=recording.moving)
        parts.append((replay_of(launches) if end > start else None, step))
        start = end

    def replay(addresses: Sequence[int]) -> None:
        with torch.inference_mode():  # the steps' views may have been made in it
            for launch, step in parts:
                if launch:
                    launch(addresses)
                if step:
                    step()

    return replay
