"""The adapters. Each real stack has an environment of its own, made by `tests/stacks/install NAME`."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import ModuleType

import pytest
import torch

from helpers import FP8, error, numbers, random_fp8
from moe_kernels.deep_gemm.settings import current
from moe_runtime.stacks import rerouting, switch

ROOT = Path(__file__).parents[2]
VLLM_ON_THE_CPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


@pytest.mark.parametrize("stack", ["torchtitan", "vllm", "sglang"])
def test_with_the_real_package(stack):
    python = ROOT / ".venv/stacks" / stack / "bin/python"
    if not python.exists() and not os.environ.get("EXPECT_STACKS"):
        pytest.skip(f"run tests/stacks/install {stack}")
    command = [
        python,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        *sorted(ROOT.glob(f"tests/stacks/on_{stack}*.py")),
    ]
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": ""} | (VLLM_ON_THE_CPU if stack == "vllm" else {})
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, env=variables)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("group", ["vllm.general_plugins", "sglang.srt.plugins"])
def test_without_the_variable_a_plugin_imports_nothing(group, monkeypatch):
    """Each has to offer its backend when it is called; on_vllm_selection.py and on_sglang.py check that."""
    monkeypatch.delenv(switch.VARIABLE, raising=False)
    program = f"""
import sys
from importlib.metadata import entry_points
entry_points(group="{group}")["moe_runtime"].load()
print(*{{"torch", "moe_kernels", "deep_gemm", "vllm", "sglang"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "\n"


@pytest.fixture
def server(monkeypatch):
    """A server that has imported a DeepGEMM already. The real one needs a GPU, so this one lists its calls."""
    theirs, user, calls = ModuleType("theirs"), ModuleType("server.layer"), []
    for name in ("fp8_gemm_nt", "fp8_m_grouped_gemm_nt_masked", "fp8_fp4_mqa_logits", "get_paged_mqa_logits_metadata"):
        setattr(theirs, name, partial(lambda name, /, *args, **options: calls.append((name, args, options)), name))
    theirs.set_num_sms = theirs.limits = [].append
    theirs.get_mk_alignment_for_contiguous_layout = lambda: 64
    user.gemm, user.schedule = theirs.fp8_gemm_nt, theirs.get_paged_mqa_logits_metadata
    monkeypatch.setitem(sys.modules, user.__name__, user)
    for setting in vars(current):
        monkeypatch.setattr(current, setting, getattr(current, setting))
    rerouting.reroute(theirs, "server")
    rerouting.reroute(theirs, "server")
    return theirs, user, calls


def test_earlier_imports_and_settings_reach_our_kernels(server, device):
    theirs, user, calls = server
    a, b = random_fp8(5, 256, device=device), random_fp8(64, 256, block_rows=128, device=device)
    user.gemm(a, b, out := torch.zeros(5, 64, dtype=torch.bfloat16, device=device))
    assert error(out, numbers(a) @ numbers(b, 128).T) < 0.004 and not calls and user.gemm is theirs.fp8_gemm_nt
    theirs.set_num_sms(10)
    assert (current.max_sms, current.alignment, theirs.limits.__self__) == (10, 64, [10])
    user.schedule(1)
    assert calls == [("get_paged_mqa_logits_metadata", (1,), {})]


def test_what_ours_refuse_reaches_theirs_as_it_came(server, caplog):
    (theirs, _, calls), out = server, torch.zeros(4, 4).bfloat16()
    fp4, sixteen_heads = (torch.zeros(4, 64, dtype=torch.int8), torch.ones(4, 1)), torch.zeros(4, 16, 128).to(FP8)
    keys, ends = (sixteen_heads[0], torch.ones(16)), torch.zeros(4).int()
    refused = [
        ("fp8_gemm_nt", (fp4, fp4, out), {"recipe_b": (1, 32)}),
        ("fp8_m_grouped_gemm_nt_masked", (None, None, out, None, 1), {"enable_overlap": True}),
        ("fp8_fp4_mqa_logits", ((sixteen_heads, None), keys, torch.ones(4, 16), ends, ends, 16), {}),
    ]
    for name, args, options in refused * 2:
        getattr(theirs, name)(*args, **options)
        called, got, keywords = calls.pop()
        assert (called, keywords) == (name, options) and list(map(id, got)) == list(map(id, args)) and not calls
    assert len(caplog.records) == 3 and "number of heads" in caplog.text and not out.any()


def test_a_fault_is_raised_and_never_left_to_theirs(server):
    (theirs, _, calls), a, b = server, random_fp8(5, 256), random_fp8(64, 384, block_rows=128)
    with pytest.raises(ValueError, match="weights"):
        theirs.fp8_gemm_nt(a, b, torch.zeros(5, 64).bfloat16())
    with pytest.raises(TypeError, match="d has type NoneType"):
        theirs.fp8_gemm_nt(a, b, None)
    assert not calls


def test_a_misspelt_switch_is_an_error(monkeypatch):
    monkeypatch.setenv(switch.VARIABLE, "yes")
    with pytest.raises(ValueError, match="MOE_RUNTIME_KERNELS is 'yes'; it must be 0 or 1"):
        switch.is_on()
