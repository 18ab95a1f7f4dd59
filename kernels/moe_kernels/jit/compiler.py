"""CUDA sources to binaries, through NVRTC. Needs no GPU."""

import contextlib
import ctypes
import functools
import hashlib
import itertools
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from moe_kernels.formats import INDEXER_DEPTHS, INDEXER_HEADS
from moe_kernels.jit import cache


@dataclass(frozen=True)
class Program:
    """One source file, compiled with some macros."""

    source: str
    macros: tuple[str, ...] = ()

    @property
    def options(self) -> list[str]:
        return ["-arch=sm_90a", "-std=c++17", "-default-device", "-Xptxas=-v", *(f"-D{macro}" for macro in self.macros)]


def _swiglu_programs(epilogue: str, suffix: str = "") -> dict[str, Program]:
    variants = {"swiglu": (0, 0), "swiglu_gathering": (0, 1), "swiglu_straddling": (1, 0)}
    return {
        name + suffix: Program("gemm.cu", (f"EPILOGUE={epilogue}", f"UP_STRADDLES={up}", f"GATHERS_ROWS={rows}"))
        for name, (up, rows) in variants.items()
    }


# What a layer runs. These are compiled together, so that no call inside an exchange waits for a compiler.
LAYER_PROGRAMS = {
    "gemm": Program("gemm.cu", ("EPILOGUE=StoreBf16", "UP_STRADDLES=false", "GATHERS_ROWS=false")),
    **_swiglu_programs("StoreSwiglu"),
    "mlp": Program("mlp.cu"),
    "lay_out": Program("lay_out.cu"),
    "rows": Program("rows.cu"),
    "routing": Program("routing.cu"),
    "router": Program("router.cu"),
}
# What a backward pass adds. These are compiled together too.
TRAINING_PROGRAMS = {
    **_swiglu_programs("KeepSwiglu", "_keeping"),
    "transpose": Program("transpose.cu"),
    "swiglu_gradient": Program("swiglu_gradient.cu"),
    "wgrad": Program("wgrad.cu"),
}
# What a layer with a group adds.
GROUP_PROGRAMS = {name: Program(f"{name}.cu") for name in ("arrivals", "sorting", "peer")}
# What a layer with biases or a gate of its own adds.
GATE_PROGRAMS = {"gate": Program("gate.cu")}
# All that is ever compiled. Sizes, strides and element types are run-time values, but for the indexer's heads.
PROGRAMS = {
    **LAYER_PROGRAMS,
    **TRAINING_PROGRAMS,
    **GROUP_PROGRAMS,
    **GATE_PROGRAMS,
    "skinny": Program("skinny.cu"),
    "runs": Program("runs.cu"),
    **{
        f"mqa_{heads}x{depth}{'_paged' * paged}": Program(
            "mqa.cu", (f"HEADS={heads}", f"DEPTH={depth}", f"PAGED={paged}")
        )
        for heads, depth, paged in itertools.product(INDEXER_HEADS, INDEXER_DEPTHS, (0, 1))
    },
}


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


def _mma_wrapper(n: int) -> str:
    """The instruction names each accumulator register, which a C++ template cannot spell."""
    count = n // 2
    registers = ", ".join(f"%{i}" for i in range(count))
    operands = ", ".join(f'"+f"(d[{i}])' for i in range(count))
    swizzled = "0x40000040"  # a descriptor's upper half: the 128-byte swizzle, and 1024 bytes to the next eight rows
    return (
        f"DEVICE void mma(float (&d)[{count}], u32 a, u32 b, int add) {{\n"
        f'  asm volatile("{{.reg .pred p; .reg .b64 a, b; setp.ne.b32 p, %{count + 2}, 0; "\n'
        f'    "mov.b64 a, {{%{count}, {swizzled}}}; mov.b64 b, {{%{count + 1}, {swizzled}}}; "\n'
        f'    "wgmma.mma_async.sync.aligned.m64n{n}k32.f32.e4m3.e4m3 {{{registers}}}, a, b, p, 1, 1;}}"\n'
        f'    : {operands} : "r"(a), "r"(b), "r"(add));\n}}\n'
    )


@functools.cache
def _sources() -> dict[str, bytes]:
    folder = resources.files("moe_kernels") / "cuda"
    sources = {file.name: file.read_bytes() for file in folder.iterdir() if file.name.endswith((".cu", ".cuh"))}
    sources["wgmma.cuh"] = "".join(_mma_wrapper(n) for n in (16, 32, 48, 64, 96, 112, 120, 128, 160, 192)).encode()
    return dict(sorted(sources.items()))


def compile_program(program: Program) -> tuple[bytes, str]:
    """The binary, and the assembler's report on registers and spills."""
    _load_builtins()
    sources = _sources()
    names = [name.encode() for name in sources]
    handle = checked(
        nvrtc.nvrtcCreateProgram(sources[program.source], b"main.cu", len(names), list(sources.values()), names)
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
    digest = hashlib.sha256(repr((program.source, program.options, nvrtc_version(), _sources())).encode())
    return cache.get_or_build(f"{name}-{digest.hexdigest()[:32]}", lambda: compile_program(program)[0])
