"""The transport under test, and the layers and tokens that the checks give it.

Every rank draws all ranks' inputs from the same seed, and compares its results with those of a layer on one rank.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moe_runtime.layer.experts import Experts
from moe_runtime.testing.accuracy import assert_accurate, error
from moe_runtime.testing.inputs import Pair, float_weights, tokens

E, WIDTH, K = 7, 128, 3
LIMITS: dict[str, Any] = {"top_k": K, "max_tokens": 100, "max_decode_tokens": 16}
LAYOUTS = ("contiguous", "masked")
ROUNDING = 6e-3  # each rank's partial sum travels in BF16


def assert_as_on_one_rank(got: Tensor, want: Tensor, what: str, exactly: bool = False) -> None:
    assert_accurate(got, want, what=what)
    found, limit = error(got, want), 0 if exactly else ROUNDING
    assert found <= limit, f"{what} is {found:.3g} from one rank's; the limit is {limit}"


class Skipped(Exception):
    """A check does not apply to this transport or device. Every rank raises it, with the reason."""


class Subject:
    """A transport on a group, and what the docs say that it cannot do."""

    def __init__(self, group: Any, device: torch.device, dispatcher: Any) -> None:
        self.group, self.device, self.dispatcher = group, device, dispatcher
        self.rank, self.size = group.rank(), group.size()
        self.is_deepep = isinstance(dispatcher, str) and dispatcher.startswith("deepep")
        self.hidden = 2048 if dispatcher == "deepep-low-latency" else 256
        self.odd_hidden = self.hidden if self.is_deepep else 101
        self.is_invariant = dispatcher in ("local", "collective", "peer", "hierarchical")
        self.trains = dispatcher != "deepep-elastic"
        self.waits_in_decode = dispatcher == "deepep" or not isinstance(dispatcher, str)
        self.tells_in_decode = dispatcher not in ("deepep-low-latency", "deepep-elastic")
        self.captures = device.type == "cuda" and not self.waits_in_decode

    def weights(self) -> Pair:
        return float_weights(E, self.hidden, WIDTH, self.device)

    def layer(self, weights: Any, **options: Any) -> Experts:
        gate_up, down = weights
        return Experts.from_weights(gate_up, down, self.group, dispatcher=self.dispatcher, **{**LIMITS, **options})

    def layers(self, weights: Any, placement: Any = None, **options: Any) -> tuple[Experts, Experts]:
        """One over the transport, and one on this rank alone."""
        layer = self.layer(weights, placement=placement, **options)
        return layer, Experts.from_weights(*weights, **{**LIMITS, **options})

    def all_tokens(
        self, counts: Sequence[int], hidden: int | None = None, experts: int = E, top_k: int = K
    ) -> tuple[list[Tensor], slice]:
        """All ranks' tokens together, and which are this rank's. `counts` repeats over the ranks."""
        counts = [counts[rank % len(counts)] for rank in range(self.size)]
        first = sum(counts[: self.rank])
        whole = tokens(sum(counts), hidden or self.hidden, experts, top_k, self.device)
        return list(whole), slice(first, first + counts[self.rank])

    def tokens(self, *args: Any, **options: Any) -> list[Tensor]:
        """This rank's part of `all_tokens`."""
        whole, own = self.all_tokens(*args, **options)
        return [part[own].clone() for part in whole]
