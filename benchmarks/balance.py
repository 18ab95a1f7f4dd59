"""How well and how fast `plan_placement` balances: python benchmarks/balance.py TEXT_FILE [OTHER_TEXT_FILE ...].

It plans for the Granite model's routing on the first half of TEXT_FILE, and tries the plans on the second half and on
the other files. Larger clusters get generated loads.
"""

import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from moe_kernels.records import Routing
from moe_kernels.reference import address_slots
from moe_runtime.cli.generate import DEFAULT_MODEL
from moe_scheduling import plan_placement
from moe_scheduling.placement import Placement, even_placement

RANKS, WINDOWS, WINDOW_TOKENS = 4, 32, 512
EXPERTS, RANKS_A_NODE, SEEDS = 256, 8, 20
Lists = list[list[int]]


def imbalance(placement: Lists, load: np.ndarray) -> float:
    """The busiest rank's load over the mean, where an expert's copies share its load evenly."""
    share = load / np.bincount([expert for experts in placement for expert in experts])
    return float(max(share[experts].sum() for experts in placement) * len(placement) / load.sum())


def routed_imbalance(placement: Lists, ids: torch.Tensor) -> float:
    """The same for ids [windows, tokens, k], addressed as a layer does it. The ranks take the windows in turn."""
    plan, rows = Placement(placement), torch.zeros(len(placement), dtype=torch.int64)
    for window, chosen in enumerate(ids):
        rank, out = window % len(placement), (torch.empty(chosen.shape, dtype=torch.int32), torch.empty(chosen.shape))
        table = torch.tensor(plan.address_table(rank, 0))
        address_slots(Routing(chosen, torch.ones(chosen.shape)), table, rank, out, None)
        rows += (out[0].flatten() // plan.experts_per_rank(0)).bincount(minlength=len(placement))
    return float(rows.max() / rows.float().mean())


def copies(old: Lists, new: Lists, ranks_a_node: int = 1) -> int:
    """How many expert copies of `new` need weights that their node does not have in `old`."""
    nodes = [set().union(*old[first : first + ranks_a_node]) for first in range(0, len(old), ranks_a_node)]
    return sum(len(set(experts) - nodes[rank // ranks_a_node]) for rank, experts in enumerate(new))


@torch.no_grad()
def recorded_ids(model: Any, tokens: list[int]) -> torch.Tensor:
    """[layers, windows, tokens, k], for windows spread evenly over `tokens`."""
    if len(tokens) < WINDOWS * WINDOW_TOKENS:
        sys.exit(f"a text has {len(tokens)} tokens; it must have {WINDOWS * WINDOW_TOKENS}, and TEXT_FILE twice that")
    ids: list[torch.Tensor] = []
    layers = [layer.block_sparse_moe.experts for layer in model.model.layers]
    hooks = [layer.register_forward_pre_hook(lambda _, args: ids.append(args[1])) for layer in layers]
    for window in range(WINDOWS):
        model.model(torch.tensor([tokens[window * len(tokens) // WINDOWS :][:WINDOW_TOKENS]]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return torch.stack(ids).unflatten(0, (WINDOWS, len(layers))).transpose(0, 1)


def on_granite(files: list[str]) -> None:
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    model = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.bfloat16)
    first, *others = (tokenizer(Path(file).read_text("utf-8-sig"), verbose=False).input_ids for file in files)
    names = ["planned for", "later", *(Path(file).name for file in files[1:])]
    traffic = [recorded_ids(model, text) for text in (first[: len(first) // 2], first[len(first) // 2 :], *others)]
    loads = [ids.flatten().bincount(minlength=model.config.num_local_experts) for ids in traffic[0]]
    even = even_placement(len(loads[0]), RANKS).experts_by_rank
    plans = {"even shares": [even] * len(loads)}
    for spare in (0, 4):
        plans[f"spare_slots={spare}"] = [plan_placement(load, RANKS, spare).experts_by_rank for load in loads]
    print(f"Granite on {RANKS} ranks: the busiest rank over the mean, in the median and the worst layer")
    for label, layers in plans.items():
        ratios = [[routed_imbalance(*pair) for pair in zip(layers, ids, strict=True)] for ids in traffic]
        cells = (f"{name} {statistics.median(r):.3f}, {max(r):.3f}" for name, r in zip(names, ratios, strict=True))
        print(f"{label}: {'; '.join(cells)}; {statistics.median(copies(even, plan) for plan in layers):g} copies")


def on_generated_load(ranks: int, spare: int) -> None:
    even, nodes, rows = even_placement(EXPERTS, ranks).experts_by_rank, ranks // RANKS_A_NODE, []
    for seed in range(SEEDS):
        random = np.random.default_rng(seed)
        load = random.lognormal(0, 1, EXPERTS)
        start = time.perf_counter()
        plan = plan_placement(load, ranks, spare, nodes).experts_by_rank
        milliseconds = (time.perf_counter() - start) * 1e3
        unaware = plan_placement(load, ranks, spare).experts_by_rank
        drifted = plan_placement(load * random.lognormal(0, 0.1, EXPERTS), ranks, spare, nodes, plan).experts_by_rank
        remote = (copies(even, placement, RANKS_A_NODE) for placement in (plan, unaware))
        moves = copies(even, plan), *remote, copies(plan, drifted)
        rows.append((milliseconds, imbalance(even, load), imbalance(plan, load), *moves))
    line = "{:.1f} ms, {:.3f} to {:.3f}, {:g} copies, {:g} between nodes ({:g} with nodes=1), {:g} after a drift"
    print(f"{ranks} ranks, spare_slots={spare}:", line.format(*np.median(rows, 0)), f"(slowest: {max(rows)[0]:.1f} ms)")


def main(*files: str) -> None:
    if files:
        on_granite(list(files))
    print(f"{EXPERTS} experts with generated loads: medians of {SEEDS}")
    for ranks, spare in [(8, 0), (32, 32), (64, 0), (64, 64), (256, 256)]:
        on_generated_load(ranks, spare)


if __name__ == "__main__":
    main(*sys.argv[1:])
