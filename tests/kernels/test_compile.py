"""NVRTC and the compile cache. Only the last tests need a GPU."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from moe_kernels import peer_layout
from moe_kernels.activations import ACTIVATIONS, Gate, activation_of
from moe_kernels.backend import compiler_unsupported_reason
from moe_kernels.formats import WEIGHT_FORMATS, ExpertKind
from moe_kernels.jit import cache, programs
from moe_kernels.jit.arguments import Pointer, Struct
from moe_kernels.jit.params.permute import Ids, TickParams
from moe_kernels.jit.programs import LAYER_PROGRAMS, PROGRAMS, Program

if reason := compiler_unsupported_reason():
    if os.environ.get("EXPECTED_NVRTC"):
        raise RuntimeError(reason)
    pytest.skip(reason, allow_module_level=True)

from moe_kernels.jit import compiler


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_RUNTIME_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def python(code, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code], env={**os.environ, **environment}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def variants(kinds):
    return {name for kind in kinds for name in (*programs.for_serving(kind), *programs.for_training(kind))}


GATE = activation_of(Gate(limit=7))
FIXED = {name for name in PROGRAMS if "-" not in name}
# Those of published models, and an offset that is known only at run time.
USUAL = variants(
    [
        ExpertKind(),
        ExpertKind(GATE, True, "fp8", 64),
        ExpertKind(ACTIVATIONS["geglu_tanh"], up_offset=64),
        ExpertKind(ACTIVATIONS["relu2"]),
        ExpertKind(weight_format="fp8_rows"),
        ExpertKind(GATE, True, "mxfp4"),
        ExpertKind(ACTIVATIONS["geglu"], up_offset=77, aligned=False),
    ]
)
USUAL |= {
    name
    for each in ("mxfp4", "nvfp4", "int4_g128", "int4_g32_zeros")
    for name in programs.for_serving(ExpertKind(weight_format=each))
}
OTHERS = variants(ExpertKind(GATE, True, each) for each in WEIGHT_FORMATS) | variants(
    ExpertKind(activation, bias, *weights)
    for activation in (*ACTIVATIONS.values(), GATE)
    for bias in (False, True)
    for weights in [("fp8", 0), ("fp8_rows", 0), *[("fp8", 96), ("fp8", 77, False)] * (activation.halves - 1)]
)
# By NVRTC's version. None of these spills is in a loop of WGMMAs over K.
SPILLED_BYTES = {
    "13.2": {
        "gemm-Fp8E4m3Rows-0-StoreBf16-0-0": 8,
        "gemm-Mxfp4-0-StoreActivatedSwiglu-0-0": 16,
        "gemm-Mxfp4-0-StoreActivatedSwiglu-0-1": 16,
        "gemm-Mxfp4-0-StoreBf16-0-0": 16,
        "sorting": 8,
    }
}


@pytest.mark.parametrize(
    "name", [*sorted(FIXED | USUAL), *(pytest.param(n, marks=pytest.mark.slow) for n in sorted(OTHERS - USUAL - FIXED))]
)
def test_every_program_compiles_without_spills_or_serialised_wgmma(name):
    version = "{}.{}".format(*compiler.nvrtc_version())
    assert version == os.environ.get("EXPECTED_NVRTC", version)
    binary, report = compiler.compile_program(PROGRAMS[name])
    assert binary.startswith(b"\x7fELF")
    # These have no registers left for a tile's terms or a lane's tables, and keep a few words on the stack.
    is_crowded = re.search("Rows-1-|gemm-(Mxfp4-1|Nvfp4|.*Int4)", name)
    allowed = 64 if is_crowded else SPILLED_BYTES.get(version, {}).get(name, 0)
    assert max(map(int, re.findall(r"(\d+) bytes stack frame", report))) <= allowed, report
    assert not re.search("warning|Performance Loss|setmaxnreg", report), report
    assert set(re.findall(r"entry function '(\w+)'", report)) == set(PROGRAMS[name].kernels)


@pytest.mark.parametrize(
    "header, old, new, message",
    [
        (
            "permute/routing.cu",
            "const int* table;\n  int* out;",
            "int* out;\n  const int* table;",
            "::table is declared at",
        ),
        ("common/ids.cuh", "int size, limit,", "int limit, size,", "Ids::limit is declared at byte 20"),
        ("common/ids.cuh", "slots, shared;", "slots; short shared;", "Ids::shared is declared with 4 bytes"),
        ("common/ids.cuh", "int size, limit,", "float size; int limit,", "Ids::size is declared as another type"),
        ("permute/routing.cu", "int* out;", "int *out, *more;", "LookUpParams is declared with 56 bytes"),
    ],
)
def test_a_struct_that_is_not_as_the_launchers_pack_it_does_not_compile(header, old, new, message, monkeypatch):
    sources = compiler._sources()
    monkeypatch.setitem(sources, header, sources[header].replace(old.encode(), new.encode()))
    with pytest.raises(RuntimeError, match=message):
        compiler.compile_program(PROGRAMS["routing"])


def test_launchers_that_declare_another_struct_do_not_compile():
    class LookUpParams(Struct):
        ids: Ids
        out: Pointer
        table: Pointer

    for declared, message in (
        (LookUpParams, "::out is declared at byte 40"),
        (TickParams, "look_up is declared to take"),
    ):
        with pytest.raises(RuntimeError, match=message):
            compiler.compile_program(Program("permute/routing.cu", {"look_up": declared}))


def test_launchers_allocate_the_whole_state_of_the_peer_transport(monkeypatch):
    text = f'#include "comm/buffer_layout.cuh"\nstatic_assert(sizeof(State) == {4 * peer_layout.STATE_WORDS});'
    monkeypatch.setitem(compiler._sources(), "size.cu", text.encode())
    assert compiler.compile_program(Program("size.cu", {}))[0].startswith(b"\x7fELF")


def test_eight_processes_race_on_a_cold_cache_without_a_toolkit(folder):
    code = "from moe_kernels.jit.compiler import cached_binary; print(cached_binary('routing').hex())"
    with ThreadPoolExecutor(8) as pool:
        binaries = set(pool.map(lambda _: python(code, PATH="", CUDA_HOME="").strip(), range(8)))
    assert binaries == {compiler.cached_binary("routing").hex()}
    assert len(list(folder.iterdir())) == 1


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:40] + b"?" + b[41:]])
def test_a_damaged_entry_is_rebuilt(folder, damage):
    assert cache.get_or_build("key", lambda: b"first binary") == cache.get_or_build("key", pytest.fail)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.get_or_build("key", lambda: b"second") == b"second" == cache.get_or_build("key", pytest.fail)


def test_an_unwritable_home_only_warns(tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # not even root can make a folder inside a file
    monkeypatch.delenv("MOE_RUNTIME_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "file"))
    with pytest.warns(UserWarning, match="set MOE_RUNTIME_CACHE"):
        assert compiler.cached_binary("routing").startswith(b"\x7fELF")


def test_an_edited_header_gets_a_new_entry(folder, monkeypatch):
    compiler.cached_binary("routing")
    sources = compiler._sources()
    monkeypatch.setitem(sources, "common/base.cuh", sources["common/base.cuh"] + b"\n")
    compiler.cached_binary("routing")
    assert len(list(folder.iterdir())) == 2


FIRST_CALL = """
import time, torch
from moe_kernels.jit import compiler
from moe_runtime import Experts

def call(experts, hidden, width, tokens):
    layer = Experts.from_weights(ones(experts, 2 * width, hidden), ones(experts, hidden, width))
    return layer(ones(tokens, hidden), ones(tokens, 8).int(), ones(tokens, 8)).sum().item()

ones = lambda *shape: torch.ones(shape, device="cuda")
ones(1).sum().item()
start = time.perf_counter()
call(128, 2048, 768, 16)
print(time.perf_counter() - start)
compiler.compile_program = None
for shape in [(2, 100, 128, 1), (9, 512, 256, 3000)]:
    call(*shape)
"""


FIRST_CALLS_IN_A_GRAPH = """
import torch
from moe_kernels import dense_gemm, weight_gradient

ones = torch.ones(128, 128, device="cuda").to(torch.float8_e4m3fn), torch.ones(128, 1, device="cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    outs = dense_gemm(ones, (ones[0], ones[1][:1])), weight_gradient(ones, ones)
graph.replay()
print(*(out.unique().item() for out in outs))
"""


@pytest.mark.gpu
def test_kernels_compile_and_load_while_a_graph_is_captured():
    assert python(FIRST_CALLS_IN_A_GRAPH).split() == ["128.0", "128.0"]


@pytest.mark.gpu
def test_a_cold_first_call_is_quick_and_nothing_compiles_after_it(folder):
    seconds = float(python(FIRST_CALL, CUDA_CACHE_DISABLE="1"))  # NVRTC has a cache of its own
    print(f"first call on a cold cache: {seconds:.1f} s")
    assert seconds < 10 and len(list(folder.iterdir())) == len(LAYER_PROGRAMS) + len(programs.for_serving(ExpertKind()))
