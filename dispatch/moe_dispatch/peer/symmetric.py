"""Memory that all the ranks of one node can write: torch's symmetric memory, or on the CPU mapped files."""

import os
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _register_process_group, _SymmetricMemory

from moe_dispatch.communicator import Communicator, brief
from moe_kernels.peer_layout import HEADER_BYTES

_OVERLAP = "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"
_node_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup] = weakref.WeakKeyDictionary()
_rendezvous_count = 0  # of this process, on any group


class NoSharedMemoryError(RuntimeError):
    """Every rank raises it together, so the group stays usable."""


def _on_every_rank(communicator: Communicator, device: torch.device, step: Callable[[], Any]) -> list[Any]:
    """Runs `step` and returns every rank's result. If it fails on one rank, all raise."""
    try:
        outcome = {"result": step()}
    except (RuntimeError, OSError) as error:
        outcome = {"error": brief(error)}
    outcomes = communicator.gather(outcome, device)
    for rank, theirs in enumerate(outcomes):
        if "error" in theirs:
            raise NoSharedMemoryError(f"rank {rank} cannot share its memory with the others: {theirs['error']}")
    return [theirs["result"] for theirs in outcomes]


@contextmanager
def _with_any_device_indices() -> Iterator[None]:
    """torch takes two ranks with the same device index for one GPU, and refuses them. Each Ray actor's is 0."""
    before = os.environ.get(_OVERLAP)
    os.environ[_OVERLAP] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_OVERLAP]
        else:
            os.environ[_OVERLAP] = before


def node_group_name(group: dist.ProcessGroup, ranks: Sequence[int]) -> Any:
    """Registers a group of this rank's node, with only what torch needs to map memory: its ranks and a store.

    `new_group` would need every rank of the world, and not only those of `group`.
    """
    if len(ranks) == group.size():
        return group.group_name
    name: Any = f"{group.group_name}-moe-node-{ranks[0]}"
    if group not in _node_groups:
        store = dist.PrefixStore(name, group.get_group_store())
        _node_groups[group] = dist.ProcessGroup(store, ranks.index(group.rank()), len(ranks))
        _register_process_group(name, _node_groups[group])  # which keeps only a weak reference
    return name


def _check_rendezvous_counts(counts: dict[int, int]) -> None:
    """Before 2.15, torch's keys in the store hold the process's count, so ranks with different ones wait for ever."""
    if len(set(counts.values())) > 1 and torch.__version__ < "2.15":
        least, most = min(counts, key=counts.__getitem__), max(counts, key=counts.__getitem__)
        raise RuntimeError(
            f"rank {most} has made more symmetric buffers than rank {least}, as when a new rank joins older ones. "
            "That takes torch 2.15 or later, or dispatcher='collective'"
        )


def _on_gpus(communicator: Communicator, device: torch.device, nbytes: int, ranks: Sequence[int]) -> list[Tensor]:
    from torch.distributed._symmetric_memory import rendezvous

    own: list[Tensor] = []
    blocks: list[Tensor] = []

    def allocate() -> int:
        # Outside torch's pool for such tensors, a block starts where its allocation does on every rank.
        own.append(_SymmetricMemory.empty_strided_p2p((nbytes,), (1,), torch.uint8, device))
        own[0][:HEADER_BYTES].zero_()
        torch.cuda.current_stream(device).synchronize()
        return _rendezvous_count

    def connect() -> None:
        global _rendezvous_count
        if len(ranks) == 1:
            return blocks.extend(own)
        _check_rendezvous_counts({rank: counts[rank] for rank in ranks})
        _rendezvous_count += 1
        with _with_any_device_indices(), torch.cuda.device(device):
            handle = rendezvous(own[0], node_group_name(communicator.group, ranks))
        blocks.extend(handle.get_buffer(index, (nbytes,), torch.uint8) for index in range(len(ranks)))
        blocks[ranks.index(communicator.rank)] = own[0]  # keeps the others mapped

    counts = _on_every_rank(communicator, device, allocate)
    _on_every_rank(communicator, device, connect)
    return blocks


def _in_files(communicator: Communicator, device: torch.device, nbytes: int, ranks: Sequence[int]) -> list[Tensor]:
    """The files are sparse, and have no name once all ranks have mapped them."""
    blocks: list[Tensor] = []
    with ExitStack() as files:

        def create() -> str:
            file = files.enter_context(tempfile.NamedTemporaryFile(prefix="moe-runtime-"))
            file.truncate(nbytes)
            return file.name

        def connect() -> None:
            for path in (paths[rank] for rank in ranks):
                os.stat(path)  # torch would create one that is missing
                blocks.append(torch.from_file(path, shared=True, size=nbytes, dtype=torch.uint8, device="cpu"))

        paths = _on_every_rank(communicator, device, create)
        _on_every_rank(communicator, device, connect)
    return blocks


def share(communicator: Communicator, device: torch.device, nbytes: int, ranks: Sequence[int] = ()) -> list[Tensor]:
    """A block of bytes on each of `ranks`, with a header of zeros. All ranks of the group call it together.

    `ranks` are those of the caller's node. By default they are the whole group.
    """
    if communicator.size == 1:
        return [torch.zeros(nbytes, dtype=torch.uint8, device=device)]
    return (_on_gpus if device.type == "cuda" else _in_files)(
        communicator, device, nbytes, ranks or range(communicator.size)
    )
