"""The timer, and the device's ceilings as measured by it."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from moe_kernels.formats import FP8

Rivals = dict[str, Callable[[], Any]]
_ROUNDS = 11


def _capture(run: Callable[[], Any]) -> torch.cuda.CUDAGraph:
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph


def _graph_times(rivals: Rivals) -> list[float]:
    """From the first kernel's start to the last one's end, for each replay.

    Before each, a 256 MB read evicts L2 without leaving dirty lines, and a pause lets the card recover from its
    power cap. The pauses also mark the replays in the trace. An untimed replay comes first of all, since the SMs keep
    code across launches: without it, a peer's second setting would find its code there and no other rival would.
    """
    graphs = [_capture(run) for run in rivals.values()]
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
        raise RuntimeError("the profiler dropped events; run the benchmark again")
    replays = [events[first + 1 : last] for first, last in zip(marks[::2], marks[1::2], strict=True)]
    return [max(event.time_range.end for event in replay) - replay[0].time_range.start for replay in replays]


def _host_times(rivals: Rivals, device: torch.device) -> list[float]:
    times = []
    for run in list(rivals.values()) * _ROUNDS:
        start = time.perf_counter()
        run()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e6)
    return times


def microseconds(rivals: Rivals, device: torch.device, graphs: bool) -> dict[str, float]:
    """Each rival's median time. They take turns, so that clock drift hits all alike."""
    times = _graph_times(rivals) if graphs else _host_times(rivals, device)
    return {name: statistics.median(times[i :: len(rivals)]) for i, name in enumerate(rivals)}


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
    rivals: Rivals = {"copy": lambda: torch.neg(source, out=target), "read": source.sum}  # a graph's memcpy is slower
    if hopper:
        a, b, one = a.to(FP8), b.to(FP8), torch.ones((), device=device)
        rivals["fp8"] = lambda: torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)
    else:
        half = a.bfloat16(), b.bfloat16()
        rivals.update(fp32=lambda: a @ b.T, bf16=lambda: half[0] @ half[1].T)
    times = microseconds(rivals, device, hopper)
    one_pass = min(times.pop("copy") / 2, times.pop("read"))
    return {"bytes": source.nbytes / one_pass * 1e6, "flops": 2 * m * n * k / min(times.values()) * 1e6}
