"""`doctor` and `bench`, and what importing the package costs."""

import json
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

from moe_runtime.bench.cases import all_cases
from moe_runtime.bench.runner import check_rivals, select_cases
from moe_runtime.bench.trial import OURS, Trial
from moe_runtime.cli.app import app


def invoke(*args):
    return CliRunner().invoke(app, args, catch_exceptions=False).stdout


def test_doctor_says_what_runs_and_why(device, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MOE_RUNTIME_CACHE", str(tmp_path / "file" / "cache"))
    found = json.loads(invoke("doctor", "--json"))
    assert ("CUDA kernels on" if device.type == "cuda" else "reference, because") in found[str(device)]
    assert "not writable" in found["kernel cache"] and torch.__version__ in invoke("doctor")


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU's cases take minutes")
def test_bench_writes_a_table_json_and_a_plot(tmp_path):
    table = invoke("bench", "--output", str(tmp_path))
    results = json.loads((tmp_path / "bench.json").read_text())
    assert {case["suite"] for case in results["cases"]} == {case.suite for case in all_cases(hopper=False)}
    assert all(case["name"] in table and 0 < case["floor_us"] < case["ours_us"] for case in results["cases"])
    assert "torch BF16" in table and (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")


def test_bench_times_nothing_that_is_wrong():
    rivals = {OURS: lambda: 0.01, "wrong": lambda: 0.5, "nan": lambda: torch.nan, "broken": lambda: 1 / 0}
    errors, failures = check_rivals(Trial(rivals, float, 0.1, 1, 1))
    assert errors == {OURS: 0.01} and list(failures) == ["wrong", "nan", "broken"]
    with pytest.raises(RuntimeError, match="moe-runtime is off by"):
        check_rivals(Trial({OURS: lambda: 0.5}, float, 0.1, 1, 1))


def test_bench_names_the_choices():
    with pytest.raises(ValueError, match="SUITE is 'sparse'; it must be one of 'dense'"):
        select_cases(["sparse"], "")
    with pytest.raises(ValueError, match="--only is 'zzz'"):
        select_cases([], "zzz")


def test_importing_needs_torch_alone_and_starts_no_cuda():
    code = (
        "import sys, torch; before = set(sys.modules); from moe_runtime import *;"
        "assert not torch.cuda.is_initialized();"
        "print(*sorted({name.split('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names))"
    )
    out = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert out.split() == ["moe_dispatch", "moe_kernels", "moe_runtime", "moe_scheduling"]
