"""A benchmark's results as tables and as a plot."""

from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from moe_runtime.bench.trial import OURS

Results = dict[str, Any]


def _by_suite(results: Results) -> dict[str, list[Results]]:
    suites: dict[str, list[Results]] = {}
    for case in results["cases"]:
        suites.setdefault(case["suite"], []).append(case)
    return suites


def _peers(cases: list[Results]) -> list[str]:
    return sorted({peer for case in cases for peer in case["peers_us"]})


def _spell(time: float | None) -> str:
    return "-" if not time else f"{time:.1f}" if time < 100 else f"{time:.0f}"


def print_tables(results: Results) -> None:
    console, peak = Console(width=120, markup=False, highlight=False), results["ceilings"]
    console.print(
        f"{results['device']}, {results['kernels']} kernels, torch {results['torch']}, "
        f"DeepGEMM {results['deep_gemm'] or 'not measured'}\n"
        f"Times in microseconds. Floors from {peak['flops'] / 1e12:.4g} TFLOPS and {peak['bytes'] / 1e12:.3g} TB/s."
    )
    for suite, cases in _by_suite(results).items():
        peers = _peers(cases)
        table = Table(suite, "Floor", OURS, *peers, "Speed-up", "Host", box=box.MARKDOWN)
        for case in cases:
            times = case["floor_us"], case["ours_us"], *map(case["peers_us"].get, peers)
            speedup = f"{case['speedup']:.2f}x" if case["speedup"] else "no peer"
            table.add_row(case["name"], *(_spell(time) for time in times), speedup, _spell(case["host_us"]))
        console.print(table)
        if mean := results["mean_speedups"].get(suite):
            console.print(f"Geometric mean over the fastest of {', '.join(peers)}: {mean:.2f}x")
        for case in cases:
            for name, failure in case["failures"].items():
                console.print(f"{name} failed on {case['name']}: {failure}")


def plot(results: Results, path: Path) -> None:
    """One panel for each suite: every rival's time as a multiple of the floor."""
    from matplotlib.figure import Figure

    suites, names = _by_suite(results), [OURS, *_peers(results["cases"])]
    heights = [1 + len(cases) * (1 + len(_peers(cases))) / 4 for cases in suites.values()]
    figure = Figure(figsize=(9, 0.6 * sum(heights) + 1), layout="constrained")
    panels = figure.subplots(len(suites), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (suite, cases) in zip(panels, suites.items(), strict=True):
        rivals = [OURS, *_peers(cases)]
        step = 0.8 / len(rivals)
        for i, rival in enumerate(rivals):
            times = [case["ours_us"] if rival == OURS else case["peers_us"].get(rival, 0) for case in cases]
            ratios = [time / case["floor_us"] for time, case in zip(times, cases, strict=True)]
            places = [row - 0.4 + (i + 0.5) * step for row in range(len(cases))]
            axes.barh(places, ratios, step, label=rival, color=f"C{names.index(rival)}")
        axes.axvline(1, color="black", linewidth=1, linestyle="--", label="floor")
        axes.set_yticks(range(len(cases)), [case["name"] for case in cases])
        axes.invert_yaxis()
        axes.set_title(suite, loc="left")
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    figure.supxlabel(f"Time over the hardware floor on {results['device']} (shorter is better)")
    figure.savefig(path, dpi=110)
