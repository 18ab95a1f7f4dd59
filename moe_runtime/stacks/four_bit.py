"""What both servers' adapters do alike with 4-bit experts."""

from torch import Tensor

from moe_kernels.four_bit import Nvfp4

PROJECTIONS = "w13", "w2"  # how the names of their parameters begin


def only_by_flag(flag: str) -> str:
    """Why the variable, which asks only for speed, leaves these experts to the server."""
    return f"the weights have 4 bits, and our kernels would quantise their activations to FP8; {flag} asks for that"


def modelopt_nvfp4(packed: Tensor, scales: Tensor, factors: Tensor) -> Nvfp4:
    """One expert's matrix. Gate and up have a factor each."""
    return Nvfp4(packed, scales, factors.reshape(-1, 1).repeat_interleave(len(packed) // factors.numel(), 0))


def compressed_nvfp4(packed: Tensor, scales: Tensor, divisors: Tensor) -> Nvfp4:
    return modelopt_nvfp4(packed, scales, 1 / divisors)
