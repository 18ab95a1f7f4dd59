"""What a layer needs of its weights, whether they are FP8 buffers or master weights that train."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from moe_kernels.formats import Operand, Quantized
from moe_runtime.mlp.compute import MlpWeights

Biases = tuple[Tensor, Tensor]  # of gate_up and down
MasterPair = tuple[Any, Any]  # this rank's gate_up and down if the layer is trainable, and else None twice


class Exported(NamedTuple):
    """One expert, as the arguments of `load_expert`."""

    expert: int
    gate_up: Quantized
    down: Quantized
    biases: Biases | None = None


class WeightStore(Protocol):
    trainable: bool
    experts: list[int]  # the ids that it holds, in order
    shared: Sequence[int]  # the last of those: the shared expert's pieces
    missing: set[int]  # those that have no weights yet

    @property
    def device(self) -> torch.device: ...

    def for_call(self, masters: MasterPair) -> MlpWeights:
        """What the experts multiply by."""

    def before_forward(self, masters: MasterPair) -> None:
        """Comes before a forward pass's `for_call`, so that copies of the weights follow any change."""

    def check(self, wait: bool = False) -> None:
        """Raises if calls have used weights that were out of date. With `wait`, graph replays count too."""

    def replay_key(self) -> Hashable:
        """Changes when a recorded launch could no longer find the weights."""

    def load(self, index: int, gate_up: Operand, down: Operand, biases: Biases | None = None) -> None:
        """Overwrites the local expert at `index`. `finish_load` follows the last."""

    def finish_load(self) -> None:
        """Updates any copies of the weights."""

    def exporter(self, dtype: torch.dtype | None) -> Callable[[int], Exported]:
        """A function from a local expert's id to its FP8 weights. Master weights are first cast to `dtype`."""
