"""Chooses between the CUDA kernels and the reference.

`native` and `reference` both implement `Kernels`. They check nothing and write into tensors that the caller
gives them; `reference` documents each.
"""

import functools
import warnings
from collections.abc import Iterable

import torch

from moe_kernels import native, reference
from moe_kernels.formats import ExpertKind
from moe_kernels.jit import launch, programs
from moe_kernels.protocol import Kernels as Kernels


def unsupported_reason(device: torch.device) -> str | None:
    """Why the CUDA kernels cannot run on this device, or None if they can."""
    if device.type != "cuda" or torch.version.cuda is None:
        return f"{device} is not an NVIDIA GPU"
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) != (9, 0):
        return f"{torch.cuda.get_device_name(device)} has compute capability {major}.{minor}, not Hopper's 9.0"
    return compiler_unsupported_reason()


def compiler_unsupported_reason() -> str | None:
    try:
        from moe_kernels.jit.compiler import nvrtc_version

        nvrtc_version()
    except (ImportError, RuntimeError, OSError) as error:
        cause = str(error).partition("\n")[0]
        return f"NVRTC cannot be loaded ({cause}); it and cuda-bindings come with torch's CUDA builds"
    return None


@functools.cache
def kernels_for(device: torch.device) -> Kernels:
    """The implementation for tensors on `device`. A kernel is compiled at its first launch."""
    if device.type == "meta":
        raise ValueError("the tensors are on the meta device; they must hold data")
    if reason := unsupported_reason(device):
        if device.type != "cpu":
            warnings.warn(f"moe-runtime uses its slow PyTorch reference on {device}: {reason}", stacklevel=2)
        return reference
    return native


def _with_programs(device: torch.device, names: Iterable[str]) -> Kernels:
    if (kernels := kernels_for(device)) is not reference:
        launch.loaded(device.index).load(names)
    return kernels


@functools.cache
def expert_kernels_for(device: torch.device, kind: ExpertKind, training: bool = False) -> Kernels:
    """As `kernels_for`. On a GPU it compiles and loads, side by side, all that such experts launch on one rank."""
    names = [*programs.LAYER_PROGRAMS, *programs.for_serving(kind), *(programs.for_training(kind) if training else ())]
    return _with_programs(device, names)


@functools.cache
def group_kernels_for(device: torch.device) -> Kernels:
    """As `kernels_for`. On a GPU it compiles and loads what an exchange between ranks needs."""
    return _with_programs(device, [*programs.LAYER_PROGRAMS, *programs.GROUP_PROGRAMS])
