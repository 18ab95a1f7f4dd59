"""A benchmark's results as a plot."""

from pathlib import Path

from matplotlib.figure import Figure

from moe_runtime.bench.report import Results, baselines_in, by_model, by_suite
from moe_runtime.bench.trial import OURS

_COLOURS = "#0b63ce", "#e69f00", "#7fb8a4", "#b8b8b8"  # ours, then the baselines


def _panel_per_suite(results: Results) -> Figure:
    """Our time and each baseline's, as a multiple of the floor."""
    suites, all_names = by_suite(results), [OURS, *baselines_in(results["cases"])]
    heights = [1 + len(cases) * (1 + len(baselines_in(cases))) / 4 for cases in suites.values()]
    figure = Figure(figsize=(9, 0.6 * sum(heights) + 1), layout="constrained")
    panels = figure.subplots(len(suites), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (suite, cases) in zip(panels, suites.items(), strict=True):
        names = [OURS, *baselines_in(cases)]
        step = 0.8 / len(names)
        for i, name in enumerate(names):
            times = [case["ours_us"] if name == OURS else case["peers_us"].get(name, 0) for case in cases]
            ratios = [time / case["floor_us"] for time, case in zip(times, cases, strict=True)]
            places = [row - 0.4 + (i + 0.5) * step for row in range(len(cases))]
            axes.barh(places, ratios, step, label=name, color=f"C{all_names.index(name)}")
        axes.axvline(1, color="black", linewidth=1, linestyle="--", label="floor")
        axes.set_yticks(range(len(cases)), [case["name"] for case in cases])
        axes.invert_yaxis()
        axes.set_title(suite, loc="left")
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    figure.supxlabel(f"Time over the hardware floor on {results['device']} (shorter is better)")
    return figure


def _panel_per_model(results: Results) -> Figure:
    """One suite's speeds by token count, wide and low enough for a README. Our bars carry their speed-ups."""
    models = by_model(results["cases"])
    names, suite = [OURS, *baselines_in(results["cases"])], results["cases"][0]["suite"]
    figure, step = Figure(figsize=(9, 3.8), layout="constrained"), 0.8 / len(names)
    panels = figure.subplots(1, len(models), squeeze=False, sharey=True)[0]
    for axes, (model, cases) in zip(panels, models.items(), strict=True):
        for i, (name, colour) in enumerate(zip(names, _COLOURS, strict=False)):
            times = [case["ours_us"] if name == OURS else case["peers_us"].get(name) for case in cases]
            shares = [100 * case["floor_us"] / time if time else 0 for time, case in zip(times, cases, strict=True)]
            places = [column - 0.4 + (i + 0.5) * step for column in range(len(cases))]
            bars = axes.bar(places, shares, step, label=name, color=colour)
            if name == OURS:
                speedups = [f"{case['speedup']:.2f}x" if case["speedup"] else "" for case in cases]
                axes.bar_label(bars, speedups, padding=2, color=colour, fontweight="bold")
        ticks = [case["name"].partition(", ")[2].removesuffix(" tokens").replace(", ", "\n") for case in cases]
        axes.set_xticks(range(len(cases)), ticks)
        axes.set(title=model, xlabel="Tokens", axisbelow=True)
        axes.margins(y=0.1)
        axes.grid(axis="y", color="0.9")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Speed, % of the hardware limit")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(names), frameon=False)
    mean = results["mean_speedups"].get(suite)
    headline = f": {mean:.2f}x the fastest baseline (geometric mean)" if mean else ""
    figure.suptitle(f"{suite} on {results['device']}{headline}")
    return figure


def plot(results: Results, path: Path) -> None:
    if len(by_suite(results)) == 1 and all(case["name"].endswith(" tokens") for case in results["cases"]):
        _panel_per_model(results).savefig(path, dpi=180)
    else:
        _panel_per_suite(results).savefig(path, dpi=110)
