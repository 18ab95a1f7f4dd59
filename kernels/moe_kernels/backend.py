"""Chooses between the CUDA kernels and the reference.

`native` and `reference` hold the same functions. They check nothing and write into tensors that the caller
gives them; `reference` documents each.
"""

import functools
import importlib
import warnings
from types import ModuleType

import torch

from moe_kernels import reference

Kernels = ModuleType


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
def kernels_for(device: torch.device) -> ModuleType:
    """The implementation for tensors on `device`. The first call for a GPU compiles and loads a layer's kernels."""
    if device.type == "meta":
        raise ValueError("the tensors are on the meta device; they must hold data")
    if reason := unsupported_reason(device):
        if device.type != "cpu":
            warnings.warn(f"moe-runtime uses its slow PyTorch reference on {device}: {reason}", stacklevel=2)
        return reference
    from moe_kernels.jit.launch import loaded

    loaded(device.index)
    return importlib.import_module("moe_kernels.native")


def _with_programs(device: torch.device, programs: str) -> ModuleType:
    if (kernels := kernels_for(device)) is not reference:
        from moe_kernels.jit import compiler, launch

        launch.loaded(device.index).load(getattr(compiler, programs))
    return kernels


@functools.cache
def training_kernels_for(device: torch.device) -> ModuleType:
    """As `kernels_for`. The first call for a GPU also compiles and loads what a backward pass needs."""
    return _with_programs(device, "TRAINING_PROGRAMS")


@functools.cache
def group_kernels_for(device: torch.device) -> ModuleType:
    """As `kernels_for`. The first call for a GPU also compiles and loads what an exchange between ranks needs."""
    return _with_programs(device, "GROUP_PROGRAMS")


@functools.cache
def gate_kernels_for(device: torch.device) -> ModuleType:
    """As `kernels_for`. The first call for a GPU also compiles and loads what biases and a `Gate` need."""
    return _with_programs(device, "GATE_PROGRAMS")
