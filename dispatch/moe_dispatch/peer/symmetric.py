"""Memory that all the ranks of one node can write: torch's symmetric memory, or on the CPU mapped files."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import _SymmetricMemory

from moe_dispatch.communicator import Communicator, brief
from moe_kernels.peer_layout import HEADER_BYTES

_OVERLAP = "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"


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


def _on_gpus(communicator: Communicator, device: torch.device, nbytes: int) -> list[Tensor]:
    from torch.distributed._symmetric_memory import rendezvous

    own: list[Tensor] = []
    blocks: list[Tensor] = []

    def allocate() -> None:
        # Outside torch's pool for such tensors, a block starts where its allocation does on every rank.
        own.append(_SymmetricMemory.empty_strided_p2p((nbytes,), (1,), torch.uint8, device))
        own[0][:HEADER_BYTES].zero_()
        torch.cuda.current_stream(device).synchronize()

    def connect() -> None:
        with _with_any_device_indices(), torch.cuda.device(device):
            handle = rendezvous(own[0], communicator.group)
        blocks.extend(handle.get_buffer(rank, (nbytes,), torch.uint8) for rank in range(communicator.size))
        blocks[communicator.rank] = own[0]  # keeps the others mapped

    _on_every_rank(communicator, device, allocate)
    _on_every_rank(communicator, device, connect)
    return blocks


def _in_files(communicator: Communicator, device: torch.device, nbytes: int) -> list[Tensor]:
    """The files are sparse, and have no name once all ranks have mapped them."""
    blocks: list[Tensor] = []
    with ExitStack() as files:

        def create() -> str:
            file = files.enter_context(tempfile.NamedTemporaryFile(prefix="moe-runtime-"))
            file.truncate(nbytes)
            return file.name

        def connect() -> None:
            for path in paths:
                os.stat(path)  # torch would create one that is missing
                blocks.append(torch.from_file(path, shared=True, size=nbytes, dtype=torch.uint8, device="cpu"))

        paths = _on_every_rank(communicator, device, create)
        _on_every_rank(communicator, device, connect)
    return blocks


def share(communicator: Communicator, device: torch.device, nbytes: int) -> list[Tensor]:
    """Every rank's block of bytes, with a header of zeros. All ranks call it together."""
    if communicator.size == 1:
        return [torch.zeros(nbytes, dtype=torch.uint8, device=device)]
    return (_on_gpus if device.type == "cuda" else _in_files)(communicator, device, nbytes)
