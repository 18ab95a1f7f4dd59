"""The timer, and the device's ceilings as measured by it."""

import math
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from moe_kernels.formats import FP8
from moe_runtime.bench.trial import baseline_of, first_line

Calls = dict[str, Callable[[], Any]]
_ROUNDS, _EAGER_ROUNDS, _TRACES = 11, 21, 3
_SUSTAINED_SECONDS, _SETTING_SECONDS = 3.0, 0.05


class CaptureError(RuntimeError):
    """The call `name` cannot be replayed from a CUDA graph."""

    def __init__(self, name: str, cause: Exception) -> None:
        super().__init__(f"{name} cannot be captured in a CUDA graph: {first_line(cause)}")
        self.name = name


def _capture(run: Callable[[], Any]) -> torch.cuda.CUDAGraph:
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph


def _capture_all(calls: Calls) -> dict[str, torch.cuda.CUDAGraph]:
    graphs = {}
    for name, run in calls.items():
        try:
            graphs[name] = _capture(run)
        except Exception as failure:
            raise CaptureError(name, failure) from failure
    return graphs


def _graph_times(calls: Calls) -> list[float]:
    graphs = list(_capture_all(calls).values())
    for _ in range(_TRACES):
        if times := _traced_times(graphs):
            return times
    raise RuntimeError("the profiler dropped events; run the benchmark again")


def _traced_times(graphs: list[torch.cuda.CUDAGraph]) -> list[float] | None:
    """From the first kernel's start to the last one's end, for each replay. None if the profiler dropped events.

    Before each, a 256 MB read evicts L2 without leaving dirty lines, and a pause lets the card recover from its
    power cap. The pauses also mark the replays in the trace. An untimed replay comes first of all, since the SMs keep
    code across launches: without it, only a baseline's second setting would find its code there.
    """
    evict = torch.ones(64 << 20, device="cuda")
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as trace:
        for graph in graphs * _ROUNDS:
            graph.replay()
            evict.sum()
            torch.cuda._sleep(4_000_000)
            graph.replay()
            torch.cuda._sleep(100)
        torch.cuda.synchronize()
    events = sorted((e for e in trace.events() or () if e.device_type.name == "CUDA"), key=lambda e: e.time_range.start)
    marks = [i for i, event in enumerate(events) if "spin_kernel" in event.name]
    if len(marks) != 2 * _ROUNDS * len(graphs):
        return None
    replays = [events[first + 1 : last] for first, last in zip(marks[::2], marks[1::2], strict=True)]
    return [max(event.time_range.end for event in replay) - replay[0].time_range.start for replay in replays]


def _host_times(calls: Calls, device: torch.device, rounds: int = _ROUNDS) -> list[float]:
    times = []
    for run in list(calls.values()) * rounds:
        start = time.perf_counter()
        run()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e6)
    return times


def microseconds(calls: Calls, device: torch.device, graphs: bool) -> dict[str, float]:
    """Each call's median time. They take turns, so that clock drift hits all alike."""
    times = _graph_times(calls) if graphs else _host_times(calls, device)
    return {name: statistics.median(times[i :: len(calls)]) for i, name in enumerate(calls)}


def interleaved_microseconds(calls: Calls) -> dict[str, float]:
    """Each eager call's median time on a GPU that stays busy. Every round has a new order, since a call's clocks
    depend on the power that the one before it drew."""
    shuffled = partial(random.Random(0).sample, list(calls), len(calls))
    names = [name for _ in range(1 + _EAGER_ROUNDS) for name in shuffled()]
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(len(names) + 1)]
    marks[0].record()
    for name, mark in zip(names, marks[1:], strict=True):
        calls[name]()
        mark.record()
    marks[-1].synchronize()
    times: dict[str, list[float]] = {name: [] for name in calls}
    for name, (start, end) in zip(names, pairwise(marks), strict=True):
        times[name].append(start.elapsed_time(end) * 1e3)
    return {name: statistics.median(each[1:]) for name, each in times.items()}  # the first round warms up


def _back_to_back(graph: torch.cuda.CUDAGraph, seconds: float) -> float:
    """The mean microseconds of replays that keep the device busy for about this long."""

    def mean(replays: int) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # the device is busy while the first timed replay is launched
        start.record()
        for _ in range(replays):
            graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / replays

    return mean(math.ceil(seconds * 1e6 / mean(2)))


def sustained_microseconds(calls: Calls) -> dict[str, float]:
    """The mean time over seconds without a pause, of each baseline's fastest setting only.

    Settings are compared in order and then in reverse, so that falling clocks hit all alike. Our call comes
    first in `calls` and is timed last, on the warmest card.
    """
    graphs, times = _capture_all(calls), {}
    for baseline in reversed(dict.fromkeys(map(baseline_of, calls))):
        short = {name: 0.0 for name in calls if baseline_of(name) == baseline}
        for name in [*short, *reversed(short)] if len(short) > 1 else []:
            short[name] += _back_to_back(graphs[name], _SETTING_SECONDS)
        fastest = min(short, key=short.__getitem__)
        times[fastest] = _back_to_back(graphs[fastest], _SUSTAINED_SECONDS)
    return times


def eager_microseconds(run: Callable[[], Any], device: torch.device, milliseconds: int) -> float:
    """On a GPU the median of calls that follow each other for about this long, by Triton's timer. Else one call."""
    if device.type != "cuda":
        return _host_times({"": run}, device, rounds=1)[0]
    from triton.testing import do_bench

    return do_bench(run, warmup=milliseconds // 4, rep=milliseconds, return_mode="median") * 1e3


def host_microseconds(run: Callable[[], Any]) -> float:
    """The median time that a warm eager call keeps the host, with a GPU's queue far from full."""
    times = []
    for _ in range(41):
        start = time.perf_counter()
        run()
        times.append((time.perf_counter() - start) * 1e6)
    torch.cuda.synchronize()
    return statistics.median(times)


def ceilings(device: torch.device, hopper: bool) -> dict[str, float]:
    """Operations and bytes a second: the library's best large matmul (FP8 on Hopper), and the faster of a large
    copy and a large read."""
    m, n, k = (4096, 8192, 16384) if hopper else (1024, 1024, 1024)
    a, b = torch.randn(m, k, device=device), torch.randn(n, k, device=device)
    source = torch.randn((1 << 29) if hopper else (1 << 25), device=device)
    target = torch.zeros_like(source)
    calls: Calls = {"copy": lambda: torch.neg(source, out=target), "read": source.sum}  # a graph's memcpy is slower
    if hopper:
        a, b, one = a.to(FP8), b.to(FP8), torch.ones((), device=device)
        calls["fp8"] = lambda: torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)
        times = microseconds(calls, device, graphs=True)
    else:
        half = a.bfloat16(), b.bfloat16()
        calls.update(fp32=lambda: a @ b.T, bf16=lambda: half[0] @ half[1].T)
        # Other processes take cores for a while, which would lower a median.
        times = {name: min(_host_times({name: run}, device)) for name, run in calls.items()}
    one_pass = min(times.pop("copy") / 2, times.pop("read"))
    return {"bytes": source.nbytes / one_pass * 1e6, "flops": 2 * m * n * k / min(times.values()) * 1e6}
