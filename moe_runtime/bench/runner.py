"""Runs the cases: every call is checked before any is timed."""

import importlib
import platform
import statistics
import traceback
from collections.abc import Callable, Sequence
from importlib import util
from typing import Any

import torch
import torch.distributed as dist

from moe_kernels.backend import unsupported_reason
from moe_kernels.checks import check_choice
from moe_runtime.bench import random_experts
from moe_runtime.bench.cases import Case, all_cases
from moe_runtime.bench.timing import (
    Calls,
    CaptureError,
    ceilings,
    host_microseconds,
    interleaved_microseconds,
    microseconds,
    sustained_microseconds,
)
from moe_runtime.bench.training_trial import TrainingTrial
from moe_runtime.bench.trial import OURS, Trial, baseline_of, check_rivals, first_line, is_ours
from moe_runtime.version import __version__


def _device() -> torch.device:
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def select_cases(suites: list[str], only: str) -> list[Case]:
    cases = all_cases(hopper=unsupported_reason(_device()) is None)
    for suite in suites:
        check_choice("SUITE", suite, list(dict.fromkeys(case.suite for case in all_cases(hopper=True))))
        if all(case.suite != suite for case in cases):
            raise ValueError(
                f"SUITE is {suite!r}; it runs only on the CUDA kernels, and {unsupported_reason(_device())}"
            )
    cases = [case for case in cases if case.suite in suites or not suites]
    if chosen := [case for case in cases if only in case.name]:
        return chosen
    raise ValueError(f"--only is {only!r}; it must be part of one of: {'; '.join(case.name for case in cases)}")


def _times(calls: Calls, trial: Trial, device: torch.device, hopper: bool, sustained: bool) -> dict[str, float]:
    if sustained:
        return sustained_microseconds(calls)
    return interleaved_microseconds(calls) if hopper and trial.eager else microseconds(calls, device, graphs=hopper)


def _measure(
    trial: Trial, device: torch.device, hopper: bool, peak: dict[str, float], sustained: bool
) -> dict[str, Any]:
    errors, failures = check_rivals(trial)
    times = None
    while times is None:
        try:
            times = _times({name: trial.calls[name] for name in errors}, trial, device, hopper, sustained)
        except CaptureError as failure:
            if failure.name == OURS:
                raise
            del errors[failure.name]
            failures[failure.name] = str(failure)
    return {
        "floor_us": max(trial.flops / peak["flops"], trial.bytes / peak["bytes"]) * 1e6,
        "host_us": host_microseconds(trial.calls[OURS]) if hopper and not trial.eager else None,
        "workspace_bytes": trial.workspace_bytes,
        "settings_us": times,
        "errors": errors,
        "failures": failures,
        "note": trial.note,
    }


def _summarise(draws: list[dict[str, Any]]) -> dict[str, Any]:
    """Mean times over the draws of one case, with each baseline in its fastest setting."""
    failures = {name: failure for draw in draws for name, failure in draw["failures"].items()}
    right = [name for name in draws[0]["errors"] if name not in failures]
    timed = [name for name in right if name in draws[0]["settings_us"]]
    times = {name: statistics.mean(draw["settings_us"][name] for draw in draws) for name in timed}
    baselines: dict[str, float] = {}
    for name, time in times.items():
        if not is_ours(name):
            baseline = baseline_of(name)
            baselines[baseline] = min(time, baselines.get(baseline, time))
    return {
        "floor_us": statistics.mean(draw["floor_us"] for draw in draws),
        "ours_us": times[OURS],
        "host_us": draws[0]["host_us"],
        "workspace_bytes": draws[0]["workspace_bytes"],
        "peers_us": baselines,
        "speedup": min(baselines.values()) / times[OURS] if baselines else None,
        "settings_us": times,
        "errors": {name: max(draw["errors"][name] for draw in draws) for name in right},
        "failures": failures,
        "variants": {name: time / times[OURS] for name, time in times.items() if is_ours(name) and name != OURS},
        "note": draws[0]["note"],
    }


def _run_case(
    case: Case, device: torch.device, deep_gemm: Any, hopper: bool, peak: dict[str, float], skip: Sequence[str]
) -> dict[str, Any]:
    draws = []
    for seed in range(case.draws):
        torch.manual_seed(seed)
        trial = case.build(device, deep_gemm)
        if isinstance(trial, TrainingTrial):
            return trial.measure(peak, skip)
        trial.calls = {
            name: call for name, call in trial.calls.items() if name == OURS or not any(text in name for text in skip)
        }
        draws.append(_measure(trial, device, hopper, peak, case.sustained))
        del trial  # before the next one is built
    return _summarise(draws)


def _growth(case: Case, result: dict[str, Any], earlier: list[dict[str, Any]]) -> dict[str, float] | None:
    """Time and workspace as multiples of those for a tenth of the tokens, if that case has run."""
    for tenth in earlier:
        if (tenth["suite"], tenth["name"]) == (case.suite, case.tenth):
            return {key: result[key] / tenth[key] for key in ("ours_us", "workspace_bytes")}
    return None


def _mean_speedups(results: list[dict[str, Any]]) -> dict[str, float]:
    speedups: dict[str, list[float]] = {}
    for result in results:
        speedups.setdefault(result["suite"], []).append(result["speedup"])
    return {suite: statistics.geometric_mean(all_) for suite, all_ in speedups.items() if all(all_)}


def run(
    cases: list[Case],
    report: Callable[[str, int, int], None],
    save: Callable[[dict[str, Any]], Any] = lambda _: None,
    skip: Sequence[str] = (),
) -> dict[str, Any]:
    """A case that fails goes to "failed_cases", and the others still run. `save` gets the results after each.

    Calls whose names contain one of `skip` are left out, but for ours.
    """
    device = _device()
    hopper = unsupported_reason(device) is None
    spec = util.find_spec("deep_gemm")
    has_deep_gemm = hopper and spec is not None and spec.name == "deep_gemm"  # not our own stand-in
    deep_gemm = importlib.import_module("moe_runtime.bench.deep_gemm_baseline") if has_deep_gemm else None
    peak = ceilings(device, hopper)
    results: dict[str, Any] = {
        "format": 1,
        "version": __version__,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} CPU",
        "kernels": "CUDA" if hopper else "reference",
        "torch": torch.__version__,
        "deep_gemm": getattr(deep_gemm.deep_gemm, "__version__", "unknown") if deep_gemm else None,
        "ceilings": peak,
        "cases": [],
        "failed_cases": [],
        "mean_speedups": {},
    }
    for done, case in enumerate(cases):
        report("Checking and timing", done, len(cases))
        result: dict[str, Any] = {"suite": case.suite, "name": case.name}
        try:
            result |= _run_case(case, device, deep_gemm, hopper, peak, skip)
        except Exception as failure:
            results["failed_cases"].append(result | {"error": first_line(failure), "traceback": traceback.format_exc()})
        else:
            results["cases"].append(result | {"growth": _growth(case, result, results["cases"])})
        incomplete = {failed["suite"] for failed in results["failed_cases"]}  # their means would flatter
        results["mean_speedups"] = _mean_speedups([r for r in results["cases"] if r["suite"] not in incomplete])
        save(results)
    random_experts.forget()
    if deep_gemm and dist.is_initialized():
        dist.destroy_process_group()
    return results


def our_failures(results: dict[str, Any]) -> list[str]:
    """What went wrong with our own calls."""
    found = [f"{case['suite']}, {case['name']}: {case['error']}" for case in results["failed_cases"]]
    for case in results["cases"]:
        where = f"{case['suite']}, {case['name']}"
        found += [f"{where}, {name}: {failure}" for name, failure in case["failures"].items() if is_ours(name)]
    return found
