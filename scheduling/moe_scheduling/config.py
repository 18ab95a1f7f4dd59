"""A layer's sizes and limits."""

from dataclasses import dataclass, fields
from functools import cached_property

from moe_kernels.activations import SWIGLU, Activation
from moe_kernels.checks import check_flag, check_size

# Ranks must make the same kind of exchange, so "auto" cannot depend on one rank's token count: it is "contiguous".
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
    activation: Activation = SWIGLU
    bias: bool = False

    def __post_init__(self) -> None:
        for field in fields(self):
            if field.type is int or (field.name == "max_rows" and self.max_rows is not None):
                check_size(field.name, getattr(self, field.name), least=int(field.default != 0))
        check_flag("bias", self.bias)
        if self.shared and not self.is_fused:
            raise ValueError(f"the layer has {self.unfused_part}; a shared expert must then stay a module of its own")

    @cached_property
    def is_fused(self) -> bool:
        """Whether the first GEMM applies the activation itself. That is plain SwiGLU, without biases."""
        return self.activation == SWIGLU and not self.bias

    @property
    def unfused_part(self) -> str:
        """For messages."""
        return "a gate or biases" if self.activation.name == "swiglu" else f"the activation {self.activation}"

    @cached_property
    def shared(self) -> int:
        """The experts that the shared expert is cut into. They follow each rank's own, and every token visits them."""
        return -(-self.shared_intermediate // self.intermediate)

    @cached_property
    def slots(self) -> int:
        """The most rows that a token takes."""
        return self.top_k + self.shared
