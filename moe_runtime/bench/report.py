"""A benchmark's results as tables."""

from statistics import geometric_mean
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from moe_runtime.bench.training_trial import BARE, BASELINE, GRADIENTS, SONIC, UNCACHED
from moe_runtime.bench.trial import OURS

Results = dict[str, Any]


def by_suite(results: Results) -> dict[str, list[Results]]:
    suites: dict[str, list[Results]] = {}
    for case in results["cases"]:
        suites.setdefault(case["suite"], []).append(case)
    return suites


def by_model(cases: list[Results]) -> dict[str, list[Results]]:
    """For cases whose names start with a model's and end with a token count. Others are left out."""
    models: dict[str, list[Results]] = {}
    for case in cases:
        if case["name"].endswith(" tokens"):
            models.setdefault(case["name"].partition(", ")[0], []).append(case)
    return models


def baselines_in(cases: list[Results]) -> list[str]:
    return sorted({baseline for case in cases for baseline in case["peers_us"]})


def _spell(time: float | None) -> str:
    return "-" if not time else f"{time:.1f}" if time < 100 else f"{time:.0f}"


def _mebibytes(size: int | None) -> str:
    return "-" if size is None else f"{size / 2**20:.1f}"


def _print_training(console: Console, case: Results) -> None:
    """One row for each implementation, with its speed-up over the fastest peer."""
    details, times = case["training"], case["settings_us"]
    fastest = min(case["peers_us"], key=times.get)
    memory = "Saved MiB", "Of baseline's", "Allocator MiB"
    table = Table(case["name"], "Time", "Speed-up", *memory, "Errors", box=box.MARKDOWN)
    for name, time in times.items():
        cells = ["-"] * len(memory)
        if saved := details["saved_bytes"].get(name):
            share = saved["activations"] / details["saved_bytes"][BASELINE]["activations"]
            cells = [_mebibytes(saved["activations"]), f"{share:.3f}", _mebibytes(saved["allocator"])]
        errors = " ".join(f"{error:.3f}" for error in details["gradient_errors"].get(name, {}).values())
        table.add_row(name, _spell(time), f"{times[fastest] / time:.2f}x", *cells, errors or "-")
    console.print(table)
    console.print(
        f"Forward and backward; floor {_spell(case['floor_us'])}, host {_spell(case['host_us'])}. {BASELINE} is "
        f"{'compiled' if details['peer_is_compiled'] else 'eager'}. "
        f"Errors against its gradients of {', '.join(GRADIENTS)}.\nSpeed-ups are over {fastest}."
    )
    if reason := details["sonic_moe_skipped"]:
        console.print(f"{SONIC} was not timed: {reason}")
    if reason := details["bare_gemms_skipped"]:
        console.print(f"{BARE} were not timed: {reason}")


def _print_variants(console: Console, cases: list[Results]) -> None:
    names = list(dict.fromkeys(name for case in cases for name in case["variants"]))
    labels = (name.removeprefix(OURS).strip() for name in names)
    table = Table(f"Time over {OURS}'s", *labels, box=box.MARKDOWN)
    for case in cases:
        ratios = map(case["variants"].get, names)
        table.add_row(case["name"], *(f"{ratio:.3f}x" if ratio else "-" for ratio in ratios))
    console.print(table)


def print_tables(results: Results) -> None:
    console, peak = Console(width=180, markup=False, highlight=False), results["ceilings"]
    console.print(
        f"{results['device']}, {results['kernels']} kernels, torch {results['torch']}, "
        f"DeepGEMM {results['deep_gemm'] or 'not measured'}\n"
        f"Times in microseconds. Floors from {peak['flops'] / 1e12:.4g} TFLOPS and {peak['bytes'] / 1e12:.3g} TB/s."
    )
    for suite, cases in by_suite(results).items():
        if suite == "training":
            for case in cases:
                _print_training(console, case)
            if mean := results["mean_speedups"].get(suite):
                uncached = geometric_mean(min(c["peers_us"].values()) / c["settings_us"][UNCACHED] for c in cases)
                console.print(f"Geometric mean over the fastest peer: {mean:.2f}x, and {uncached:.2f}x uncached")
            continue
        baselines = baselines_in(cases)
        table = Table(suite, "Floor", OURS, *baselines, "Speed-up", "Host", box=box.MARKDOWN)
        has_workspace = any(case["workspace_bytes"] for case in cases)
        if has_workspace:
            table.add_column("Workspace MiB")
        for case in cases:
            times = case["floor_us"], case["ours_us"], *map(case["peers_us"].get, baselines)
            speedup = f"{case['speedup']:.2f}x" if case["speedup"] else "no baseline"
            workspace = [f"{case['workspace_bytes'] / 2**20:.4g}"] if has_workspace else []
            table.add_row(case["name"], *map(_spell, times), speedup, _spell(case["host_us"]), *workspace)
        console.print(table)
        if mean := results["mean_speedups"].get(suite):
            console.print(f"Geometric mean over the fastest of {', '.join(baselines)}: {mean:.2f}x")
            for model, own in by_model(cases).items():
                console.print(f"  {model}: {geometric_mean(case['speedup'] for case in own):.2f}x")
        if growths := [case["growth"] for case in cases if case["growth"]]:
            time, space = (max(growth[key] for growth in growths) for key in ("ours_us", "workspace_bytes"))
            console.print(f"Ten times the tokens takes at most {time:.2f}x the time and {space:.2f}x the workspace")
        if any(case["variants"] for case in cases):
            _print_variants(console, cases)
        for note in dict.fromkeys(case["note"] for case in cases if case["note"]):
            console.print(note)
        for case in cases:
            for name, failure in case["failures"].items():
                console.print(f"{name} failed on {case['name']}: {failure}")


def print_dispatch(results: Results) -> None:
    console, nodes = Console(width=130, markup=False, highlight=False), results["nodes"]
    console.print(f"{results['ranks']} ranks on {nodes} node{'s' * (nodes > 1)}, {results['device']}")
    table = Table("dispatch", "Transport", "Dispatch us", "GB/s", "With combine us", "GB/s", "Run", box=box.MARKDOWN)
    for case in results["cases"]:
        pairs = [(case[f"{part}_us"], case[f"{part}_bytes"]) for part in ("dispatch", "round_trip")]
        cells = [cell for time, size in pairs for cell in (_spell(time), f"{size / time / 1e3:.3g}")]
        table.add_row(case["name"], case["transport"], *cells, "replayed" if case["replayed"] else "eager")
    console.print(table)
    console.print("GB/s counts one row for each token and other rank that it goes to, out of one rank.")
    if results["ranks_share_a_gpu"]:
        console.print("Ranks share a GPU and take turns on it, so these times say nothing about a cluster.")
    for transport, reason in results["skipped"].items():
        console.print(f"{transport} was left out: {reason}")
