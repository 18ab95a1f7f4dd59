"""The tensors of a checkpoint: their names, and how they are written and read.

Each trained parameter has `weights/NAME`, `exp_avg/NAME` and `exp_avg_sq/NAME` in FP32, under the name that
transformers gives it. Each expert is a tensor of its own, `.../NAME/EXPERT`, so any placement can read it.
"""

import contextlib
import pickle
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.checkpoint.metadata import StorageMeta

from moe_runtime.models.model_experts import check_trainable
from moe_runtime.models.parallelize import experts_modules


class _Writer(dcp.FileSystemWriter):
    def storage_meta(self) -> StorageMeta:
        """Leaves out the folder's path, which is temporary, and whose pickle ties a file to a Python release."""
        return StorageMeta(save_id=self.save_id)


def stacked_weights(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """For each [E, ...] parameter of a model that is not yet parallelized: its module, and its name in `Experts`."""
    modules = set(experts_modules(model))
    for module in modules:
        check_trainable(module)
    named = [(name, module) for name, module in model.named_modules() if module in modules]
    return {f"{name}.{part}_proj": (module, part) for name, module in named for part in ("gate_up", "down")}


def entries(kind: str, name: str, tensor: Tensor, experts: Iterable[int] | None) -> dict[str, Tensor]:
    """Views of one tensor under their names in a checkpoint. `experts` are the ids along its first dimension."""
    if experts is None:
        return {f"{kind}/{name}": tensor.detach()}
    return {f"{kind}/{name}/{expert}": tensor.detach()[index] for index, expert in enumerate(experts)}


@contextlib.contextmanager
def _plain_errors(failure: str) -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is .* single process")
        try:
            yield
        except dcp.CheckpointException as error:  # no Exception, and its text is a traceback for each rank
            cause, _ = next(iter(error.failures.values()))
            is_garbled = isinstance(cause, pickle.UnpicklingError)  # torch would advise turning off its safety check
            raise RuntimeError(f"{failure}: {'a file in it is damaged' if is_garbled else cause}") from error


def save(tensors: dict[str, Tensor], folder: Path, group: ProcessGroup | None) -> None:
    """Every rank calls this. A tensor that several have is written once."""
    with _plain_errors(f"the checkpoint could not be written to {folder.parent}"):
        dcp.save(tensors, storage_writer=_Writer(folder), process_group=group, no_dist=group is None)


def load(tensors: dict[str, Tensor], folder: Path) -> None:
    """Fills the tensors in place, whatever their dtype. It needs no other rank."""
    with _plain_errors(f"the checkpoint {folder} could not be read"):
        dcp.load(tensors, storage_reader=dcp.FileSystemReader(folder), no_dist=True)
