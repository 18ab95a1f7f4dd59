"""An exchange's tag says what it is. Ranks whose tags differ are out of step.

It is an int64: from the top, 3 bits of kind, 16 of the layer's number, 16 of its copy's, and 28 of a sequence number.
No kind is 0, so the launch cache never takes a tag for an address.

A forward exchange leaves the sequence number 0. The transport pairs each rank's nth exchange with the others' anyway,
and a graph would freeze a number from the host, while one rank may replay what another runs eagerly.
"""

from enum import IntEnum

import torch

from moe_kernels.peer_layout import SEQUENCE_BITS

_KIND, _LAYER, _COPY, _FIELD = 60, 44, SEQUENCE_BITS + 4, 0xFFFF


class Kind(IntEnum):
    """A tag's top bits."""

    CALL = 1 << _KIND
    MASKED_CALL = 2 << _KIND  # only for a transport on which the layouts cannot meet
    RECOMPUTATION = 3 << _KIND  # the dispatch that a frozen layer repeats before its backward pass
    BACKWARD = 4 << _KIND  # the sequence number is that of its forward exchange
    REPLIES = 5 << _KIND  # the sequence number counts the later exchanges that have not replied either
    LOAD = 6 << _KIND


_DOING = {
    Kind.CALL: "calls {layer}",
    Kind.MASKED_CALL: "calls {layer} in the masked layout",
    Kind.RECOMPUTATION: "begins a backward pass of {layer}",
    Kind.BACKWARD: "runs the backward pass of {layer} for exchange {sequence}",
    Kind.REPLIES: "computes a call of {layer} ahead of {sequence} that started later",
    Kind.LOAD: "reads the load of {layer}, or rebalances it",
}


def layer_tag(number: int, copy: int = 0) -> int:
    """The bits that name a layer."""
    return (number & _FIELD) << _LAYER | (copy & _FIELD) << _COPY


def kind_of(tag: int) -> Kind:
    return Kind(tag >> _KIND << _KIND)


def with_kind(tag: int, kind: Kind) -> int:
    return tag & (1 << _KIND) - 1 | kind


def _describe(tag: int) -> str:
    copy, layer = tag >> _COPY & _FIELD, f"layer {tag >> _LAYER & _FIELD}"
    doing = next((text for kind, text in _DOING.items() if kind >> _KIND == tag >> _KIND), "sends something else")
    return doing.format(layer=f"copy {copy} of {layer}" if copy else layer, sequence=tag & (1 << _COPY) - 1)


class Mismatch:
    """Zeros on the host, which get each rank's tag in the first exchange where those differ. They then stay."""

    def __init__(self, ranks: int, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.words = torch.zeros(ranks, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
        self._view = self.words.numpy()

    def __bool__(self) -> bool:
        return bool(self._view[0] and self._view.all())  # a kernel may be half-way through them

    def record(self, tags: list[int]) -> None:
        """As a kernel does."""
        if not self:
            self._view[:] = [tag or -1 for tag in tags]

    def __str__(self) -> str:
        first, *_ = tags = self._view.tolist()
        rank = next((rank for rank, tag in enumerate(tags) if tag != first), len(tags) - 1)
        return (
            f"the ranks are out of step: rank 0 {_describe(first)}, and rank {rank} {_describe(tags[rank])}. "
            "All must make the same calls and backward passes in the same order. Layers are numbered from 0 as they "
            "were built on the group, which is now unusable"
        )
