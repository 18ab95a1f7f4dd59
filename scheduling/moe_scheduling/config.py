"""A layer's sizes and limits."""

from dataclasses import dataclass, fields
from functools import cached_property

from moe_kernels.activations import SWIGLU, Activation
from moe_kernels.checks import check_choice, check_flag, check_size
from moe_kernels.formats import WEIGHT_FORMATS, ExpertKind, group_of, is_aligned, up_offset_of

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
    weight_format: str = "fp8"

    def __post_init__(self) -> None:
        for field in fields(self):
            if field.type is int or (field.name == "max_rows" and self.max_rows is not None):
                check_size(field.name, getattr(self, field.name), least=int(field.default != 0))
        check_flag("bias", self.bias)
        check_choice("weight_format", self.weight_format, WEIGHT_FORMATS)
        for name in ("hidden", "intermediate"):
            if (size := getattr(self, name)) % (group := group_of(self.weight_format)):
                raise ValueError(f"{name} is {size}; in {self.weight_format} it must be a multiple of {group}")

    @cached_property
    def kind(self) -> ExpertKind:
        """A layer keeps gate and up in one tensor."""
        up_offset = up_offset_of(self.activation, self.weight_format, self.intermediate)
        aligned = is_aligned(self.hidden, self.intermediate)
        return ExpertKind(self.activation, self.bias, self.weight_format, up_offset, aligned)

    @cached_property
    def shared(self) -> int:
        """The experts that the shared expert is cut into. They follow each rank's own, and every token visits them."""
        return -(-self.shared_intermediate // self.intermediate)

    @cached_property
    def slots(self) -> int:
        """The most rows that a token takes."""
        return self.top_k + self.shared
