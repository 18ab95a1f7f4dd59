"""What a layer needs of its weights, whether they are quantised buffers or master weights that train."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from moe_kernels.formats import Weight, WeightOperand
from moe_runtime.mlp.compute import MlpWeights
from moe_scheduling.config import LayerConfig

Biases = tuple[Tensor, Tensor]  # of gate_up and down
WEIGHT_NAMES, BIAS_NAMES = ("gate_up", "down"), ("gate_up_bias", "down_bias")
NAMES = *WEIGHT_NAMES, *BIAS_NAMES
MasterTensors = tuple[Any, ...]  # this rank's part of each parameter in `NAMES`, or None where the layer has no such
NO_MASTERS: MasterTensors = (None,) * len(NAMES)


def shapes_of(config: LayerConfig, experts: int) -> dict[str, tuple[int, ...]]:
    """By name, the shapes of so many experts' weights, and then of their biases if they have any."""
    gate_up = experts, config.activation.halves * config.intermediate, config.hidden
    down = experts, config.hidden, config.intermediate
    return dict(zip(NAMES if config.bias else WEIGHT_NAMES, (gate_up, down, gate_up[:2], down[:2]), strict=False))


class Exported(NamedTuple):
    """One expert, as the arguments of `load_expert`."""

    expert: int
    gate_up: WeightOperand
    down: WeightOperand
    biases: Biases | None = None


class WeightStore(Protocol):
    trainable: bool
    experts: list[int]  # the ids that it holds, in order
    shared: Sequence[int]  # the last of those: the shared expert's pieces
    missing: set[int]  # those that have no weights yet

    @property
    def device(self) -> torch.device: ...

    def for_call(self, masters: MasterTensors) -> MlpWeights:
        """What the experts multiply by."""

    def before_forward(self, masters: MasterTensors) -> None:
        """Comes before a forward pass's `for_call`, so that copies of the weights follow any change."""

    def check(self, wait: bool = False) -> None:
        """Raises if calls have used weights that were out of date. With `wait`, graph replays count too."""

    def replay_key(self) -> Hashable:
        """Changes when a recorded launch could no longer find the weights."""

    def load(self, index: int, gate_up: Weight, down: Weight, biases: Biases | None = None) -> None:
        """Overwrites the local expert at `index`. `finish_load` follows the last."""

    def finish_load(self) -> None:
        """Updates any copies of the weights."""

    def exporter(self, dtype: torch.dtype | None) -> Callable[[int], Exported]:
        """A function from a local expert's id to its quantised weights. Master weights are first cast to `dtype`."""
