"""CUDA sources to binaries, through NVRTC. Needs no GPU."""

import contextlib
import ctypes
import functools
import hashlib
from collections.abc import Iterator
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from moe_kernels.jit import cache
from moe_kernels.jit.programs import PROGRAMS, Program

_SWIZZLED = "0x40000040"  # a descriptor's upper half: the 128-byte swizzle, and 1024 bytes to the next eight rows


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a `cuda-bindings` call, which returns a status first."""
    if int(result[0]):
        raise RuntimeError(f"a CUDA call failed with {result[0].name}")
    return result[1] if len(result) == 2 else result[1:]


def nvrtc_version() -> tuple[int, int]:
    major, minor = checked(nvrtc.nvrtcVersion())
    return major, minor


@functools.cache
def _load_builtins() -> None:
    """NVRTC 13 looks for its second library by name alone, and misses the one beside it in a wheel."""
    name = "libnvrtc-builtins.so.{}.{}".format(*nvrtc_version())
    with contextlib.suppress(OSError):
        mapped = {Path(line.split(maxsplit=5)[-1]) for line in Path("/proc/self/maps").read_text().splitlines()}
        for path in mapped:
            if path.name.startswith("libnvrtc.so") and path.with_name(name).is_file():
                ctypes.CDLL(str(path.with_name(name)))


def _wgmma_wrapper(n: int) -> str:
    """The instruction names each accumulator register, which a C++ template cannot spell."""
    count = n // 2
    registers = ", ".join(f"%{i}" for i in range(count))
    operands = ", ".join(f'"+f"(d[{i}])' for i in range(count))
    return (
        f"DEVICE void wgmma_e4m3(float (&d)[{count}], u32 a, u32 b, int add) {{\n"
        f'  asm volatile("{{.reg .pred p; .reg .b64 a, b; setp.ne.b32 p, %{count + 2}, 0; "\n'
        f'    "mov.b64 a, {{%{count}, {_SWIZZLED}}}; mov.b64 b, {{%{count + 1}, {_SWIZZLED}}}; "\n'
        f'    "wgmma.mma_async.sync.aligned.m64n{n}k32.f32.e4m3.e4m3 {{{registers}}}, a, b, p, 1, 1;}}"\n'
        f'    : {operands} : "r"(a), "r"(b), "r"(add));\n}}\n'
    )


def _wgmma_wrapper_from_registers(n: int) -> str:
    """The same, with the M side in registers."""
    count = n // 2
    registers, a = (", ".join(f"%{i}" for i in each) for each in (range(count), range(count + 2, count + 6)))
    operands = ", ".join(f'"+f"(d[{i}])' for i in range(count))
    return (
        f"DEVICE void wgmma_e4m3(float (&d)[{count}], uint4 a, u32 b, int add) {{\n"
        f'  asm volatile("{{.reg .pred p; .reg .b64 b; setp.ne.b32 p, %{count + 1}, 0; "\n'
        f'    "mov.b64 b, {{%{count}, {_SWIZZLED}}}; "\n'
        f'    "wgmma.mma_async.sync.aligned.m64n{n}k32.f32.e4m3.e4m3 {{{registers}}}, {{{a}}}, b, p, 1, 1;}}"\n'
        f'    : {operands} : "r"(b), "r"(add), "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w));\n}}\n'
    )


def _read_folder(folder: Traversable, prefix: str = "") -> Iterator[tuple[str, bytes]]:
    for entry in folder.iterdir():
        if entry.is_dir():
            yield from _read_folder(entry, f"{prefix}{entry.name}/")
        elif entry.name.endswith((".cu", ".cuh")):
            yield prefix + entry.name, entry.read_bytes()


@functools.cache
def _sources() -> dict[str, bytes]:
    """By their paths in cuda/, which is how they include each other."""
    sources = dict(_read_folder(resources.files("moe_kernels") / "cuda"))
    widths = 8, 16, 32, 48, 64, 96, 112, 120, 128, 160, 192
    wrappers = *map(_wgmma_wrapper, widths), *map(_wgmma_wrapper_from_registers, (8, 16, 32, 64))
    sources["sm90/wgmma.cuh"] = "".join(wrappers).encode()
    return dict(sorted(sources.items()))


def compile_program(program: Program) -> tuple[bytes, str]:
    """The binary, and the assembler's report on registers and spills."""
    _load_builtins()
    sources = _sources()
    names = [name.encode() for name in sources]
    handle = checked(
        nvrtc.nvrtcCreateProgram(program.text.encode(), b"main.cu", len(names), list(sources.values()), names)
    )
    try:
        options = [option.encode() for option in program.options]
        if nvrtc_version() >= (12, 9):  # a hit in NVRTC's own cache would come without the report
            options.append(b"--no-cache")
        (status,) = nvrtc.nvrtcCompileProgram(handle, len(options), options)
        log = bytes(checked(nvrtc.nvrtcGetProgramLogSize(handle)))
        checked(nvrtc.nvrtcGetProgramLog(handle, log))
        report = log.rstrip(b"\0").decode()
        if int(status):
            raise RuntimeError(f"NVRTC could not compile {program}:\n{report}")
        binary = bytes(checked(nvrtc.nvrtcGetCUBINSize(handle)))
        checked(nvrtc.nvrtcGetCUBIN(handle, binary))
        return binary, report
    finally:
        nvrtc.nvrtcDestroyProgram(handle)


def cached_binary(name: str) -> bytes:
    """The binary of `PROGRAMS[name]`, compiled unless the disk cache has it."""
    program = PROGRAMS[name]
    digest = hashlib.sha256(repr((program.text, program.options, nvrtc_version(), _sources())).encode())
    return cache.get_or_build(f"{name}-{digest.hexdigest()[:32]}", lambda: compile_program(program)[0])
