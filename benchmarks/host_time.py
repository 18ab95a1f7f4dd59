"""The microseconds for which an eager call keeps the host, warm and cold: python benchmarks/host_time.py.

A warm call repeats an earlier one, so the launch cache replays it. A cold call has an input with a row stride that no
call has had, so its arguments are checked and packed in full. Kernels are compiled before either is timed.

It uses only public names and leaves out those that are missing, so that it can compare two releases.
"""

import argparse
import itertools
import json
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import moe_kernels as kernels
import moe_runtime as runtime
from moe_kernels import quantize, quantize_weights
from moe_runtime import Experts, Workspace, expert_mlp

EXPERTS, HIDDEN, INTERMEDIATE, TOP_K = 32, 1024, 512, 8  # Granite 1B's
WARM_UP, CALLS = 8, 41  # few enough that the GPU's queue never fills

Case = tuple[str, Callable[[Any], object], Any]  # its name, the call, and its input: a float tensor or an FP8 pair

_paddings = itertools.count(16, 16)  # in elements; these keep rows aligned


def with_new_strides(x: Any) -> list[Any]:
    """Inputs shaped as x, each with a row stride of its own."""
    if isinstance(x, tuple):
        return [(values, x[1]) for values in with_new_strides(x[0])]
    strides = [x.shape[1] + next(_paddings) for _ in range(CALLS)]
    memory = x.new_zeros(len(x) * strides[-1])
    return [memory.as_strided(x.shape, (stride, 1)) for stride in strides]


def median_microseconds(call: Callable[[Any], object], inputs: list[Any]) -> float:
    times = []
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    for x in inputs:
        start = time.perf_counter()
        call(x)
        times.append((time.perf_counter() - start) * 1e6)
    return statistics.median(times)


def gemm_cases(x: Tensor, rows: Any, gate_up: Any, counts: Tensor) -> Iterator[Case]:
    """Each with the caller's `out`, and without."""
    depth = -(-len(x) // 128) * 128
    columns, sizes = quantize(torch.randn(HIDDEN, depth, device=x.device)), counts.new_tensor([depth])
    gemms = (
        (kernels.dense_gemm, quantize(x), [(gate_up[0][0], gate_up[1][0])]),
        (kernels.grouped_gemm, rows, [gate_up, counts]),
        (kernels.weight_gradient, columns, [columns]),
        (kernels.grouped_weight_gradient, columns, [columns, sizes]),
    )
    for gemm, first, others in gemms:
        yield f"{gemm.__name__}, out", calling(gemm, *others, gemm(first, *others)), first
        yield gemm.__name__, calling(gemm, *others), first


def calling(function: Callable[..., Any], *others: Any, **options: Any) -> Callable[[Any], object]:
    return lambda first: function(first, *others, **options)


def fused_cases(x: Tensor, gate_up: Any, down: Any, ids: Tensor, weights: Tensor) -> Iterator[Case]:
    fused = partial(calling, runtime.fused_experts, gate_up, down, ids, weights)
    needs = runtime.query_fused_experts(len(x), TOP_K, EXPERTS, HIDDEN, INTERMEDIATE, device=x.device)
    memory = torch.empty(needs.workspace_bytes, dtype=torch.uint8, device=x.device)
    expert_map = torch.arange(EXPERTS, dtype=torch.int32, device=x.device)
    yield "fused_experts, Workspace", fused(workspace=Workspace()), x
    yield "fused_experts, Workspace.over", fused(workspace=Workspace.over(memory)), x
    yield "fused_experts, no workspace", fused(), x
    yield "fused_experts, Workspace, expert_map", fused(workspace=Workspace(), expert_map=expert_map), x


def cases(tokens: int, device: torch.device) -> Iterator[Case]:
    randn = partial(torch.randn, dtype=torch.bfloat16, device=device)
    gate_up = quantize_weights(randn(EXPERTS, 2 * INTERMEDIATE, HIDDEN) / HIDDEN**0.5)
    down = quantize_weights(randn(EXPERTS, HIDDEN, INTERMEDIATE) / INTERMEDIATE**0.5)
    scores, ids = torch.randn(tokens, EXPERTS, device=device).topk(TOP_K)
    x, ids, weights = randn(tokens, HIDDEN), ids.int(), scores.softmax(1)
    rows, counts = quantize(randn(tokens * TOP_K, HIDDEN)), ids.flatten().bincount(minlength=EXPERTS).int()

    yield from gemm_cases(x, rows, gate_up, counts)
    mlp = partial(calling, expert_mlp, gate_up, down, counts)
    yield "expert_mlp, out, Workspace", mlp(out=randn(tokens * TOP_K, HIDDEN), workspace=Workspace()), rows
    yield "expert_mlp", mlp(), rows
    if hasattr(runtime, "fused_experts"):
        yield from fused_cases(x, gate_up, down, ids, weights)
    yield "Experts", calling(Experts.from_local(gate_up, down, top_k=TOP_K, max_tokens=tokens), ids, weights), x


@torch.no_grad()
def measure(tokens: int, device: torch.device) -> Iterator[dict[str, Any]]:
    for name, call, x in cases(tokens, device):
        median_microseconds(call, [x] * WARM_UP)
        warm, cold = (median_microseconds(call, inputs) for inputs in ([x] * CALLS, with_new_strides(x)))
        yield {"call": name, "tokens": tokens, "warm_us": round(warm, 1), "cold_us": round(cold, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 1024])
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each call")
    options = parser.parse_args()
    if min(options.tokens) < 1:
        parser.error(f"--tokens has {min(options.tokens)}; each must be at least 1")
    if not torch.cuda.is_available():
        parser.error("it times the launches of CUDA kernels, and there is no GPU")
    torch.manual_seed(0)
    if not options.json:
        print("| Call | Tokens | Warm, us | Cold, us |\n|---|---|---|---|")
    for tokens in options.tokens:
        for row in measure(tokens, torch.device("cuda", 0)):
            print(json.dumps(row) if options.json else f"| {' | '.join(map(str, row.values()))} |", flush=True)


if __name__ == "__main__":
    main()
