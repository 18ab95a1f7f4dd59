"""A layer's sizes and limits, and the choice of layout."""

from dataclasses import dataclass, fields

from moe_kernels.checks import check_choice, check_size
from moe_kernels.gate import SWIGLU, Gate

LAYOUTS = ("auto", "contiguous", "masked")


@dataclass(frozen=True)
class LayerConfig:
    """What the ranks of a group must agree on, beside the placement."""

    num_experts: int
    hidden: int
    intermediate: int
    top_k: int
    max_tokens: int
    max_decode_tokens: int
    batch_invariant: bool
    shared_intermediate: int = 0
    max_rows: int | None = None
    gate: Gate | None = None
    bias: bool = False

    def __post_init__(self) -> None:
        for field in fields(self):
            if field.type is int or (field.name == "max_rows" and self.max_rows is not None):
                check_size(field.name, getattr(self, field.name), least=int(field.default != 0))
        if not isinstance(self.gate, Gate | None):
            raise TypeError(f"gate has type {type(self.gate).__name__}; it must be a Gate or None")
        if not isinstance(self.bias, bool):
            raise TypeError(f"bias is {self.bias!r}; it must be True or False")
        if self.shared and not self.is_swiglu:
            raise ValueError("the layer has a gate or biases; a shared expert must then stay a module of its own")

    @property
    def is_swiglu(self) -> bool:
        """Whether the experts are `silu(gate) * up` without biases, which the first GEMM computes itself."""
        return not self.bias and self.gate in (None, SWIGLU)

    @property
    def shared(self) -> int:
        """The experts that the shared expert is cut into. They follow each rank's own, and every token visits them."""
        return -(-self.shared_intermediate // self.intermediate)

    @property
    def slots(self) -> int:
        """The most rows that a token takes."""
        return self.top_k + self.shared


def is_masked(layout: str) -> bool:
    """Ranks must make the same kind of exchange, so "auto" cannot depend on one rank's token count."""
    check_choice("layout", layout, LAYOUTS)
    return layout == "masked"
