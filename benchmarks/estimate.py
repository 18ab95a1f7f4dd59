"""Estimates DeepSeek-V3's routed experts on 8 to 256 GPUs, from one H100: python benchmarks/estimate.py.

It times one rank's GEMMs and counts its bytes. The links' rates are assumed, and `--help` lists them.
"""

import argparse
from functools import partial

import torch

from moe_dispatch.collective.message import message_bytes
from moe_kernels.backend import unsupported_reason
from moe_kernels.peer_layout import COMBINE, DISPATCH, BufferSizes
from moe_runtime import Workspace, expert_mlp, select_experts
from moe_runtime.bench.timing import microseconds
from moe_runtime.bench.trial import random_fp8
from moe_runtime.layer.group import GroupPipeline
from moe_scheduling.config import LayerConfig

CONFIG = LayerConfig(256, 7168, 2048, top_k=8, max_tokens=8192, max_decode_tokens=128, batch_invariant=False)
LAYERS, NODE, SIZES, GIB = 58, 8, (8, 16, 32, 64, 128, 256), 2**30
MESSAGE, REPLY = message_bytes(CONFIG.hidden, CONFIG.top_k, torch.int16), 2 * CONFIG.hidden
EXPERT = 3 * CONFIG.hidden * CONFIG.intermediate * (1 + 4 / 128**2)  # bytes, with the scales
DEVICE = torch.device("cuda", 0)


def routing(tokens: int) -> torch.Tensor:
    """The model's rule on even scores: a token's experts lie in four of eight groups."""
    logits = torch.randn(tokens, CONFIG.num_experts, device=DEVICE)
    bias = torch.zeros(CONFIG.num_experts, device=DEVICE)
    return select_experts(logits, CONFIG.top_k, scoring="sigmoid", bias=bias, groups=8, top_groups=4)[0]


def experts_microseconds(ranks: int, tokens: int) -> float:
    """Rank 0's two GEMMs when every rank brings these tokens."""
    experts, hidden, width = CONFIG.num_experts // ranks, CONFIG.hidden, CONFIG.intermediate
    counts = routing(ranks * tokens).flatten().bincount()[:experts].int()
    weights = [random_fp8((experts, *shape), DEVICE, weights=True) for shape in ((2 * width, hidden), (hidden, width))]
    rows = random_fp8((int(counts.sum()), hidden), DEVICE)
    out, row_weights = rows[1].new_empty(rows[0].shape, dtype=torch.bfloat16), rows[1].new_ones(len(rows[0]))
    call = partial(expert_mlp, rows, *weights, counts, row_weights, out, Workspace())
    return microseconds({"": call}, DEVICE, graphs=True)[""]


def transports(ranks: int, tokens: int) -> list[str]:
    if ranks == NODE:
        return ["peer"]
    has_normal_mode = ranks <= 160
    if tokens == CONFIG.max_decode_tokens:
        return ["deepep-low-latency" if has_normal_mode else "deepep-elastic"]
    return ["collective", "deepep"] if has_normal_mode else ["collective"]


def messages(ranks: int, transport: str) -> tuple[float, float, float]:
    """The mean number of messages for one token: in all, over NVLink, and over the network."""

    def destinations(count: int) -> float:
        owners = routing(65536).long() // (CONFIG.num_experts // count)
        return float(torch.zeros(len(owners), count, device=DEVICE).scatter_(1, owners, 1).sum(1).mean())

    arriving = CONFIG.top_k if transport == "deepep-low-latency" else destinations(ranks)
    if transport == "deepep":  # crosses the network once for each node, and spreads out there
        return arriving, arriving * (NODE - 1) / NODE, destinations(ranks // NODE) * (ranks - NODE) / ranks
    return arriving, arriving * (NODE - 1) / ranks, arriving * (ranks - NODE) / ranks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--nvlink", type=float, default=360, help="GB/s out of a GPU, within a node")
    parser.add_argument("--network", type=float, default=45, help="GB/s out of a GPU, between nodes")
    parser.add_argument("--latency", type=float, nargs=2, default=(10, 20), help="us one way, within and between nodes")
    parser.add_argument("--packing", type=float, default=2700, help="GB/s, as `bench packing` measures")
    rates = parser.parse_args()
    if reason := unsupported_reason(DEVICE) if torch.cuda.is_available() else "there is no GPU":
        parser.error(f"it times the CUDA kernels, and {reason}")
    torch.manual_seed(0)
    for tokens in (CONFIG.max_decode_tokens, CONFIG.max_tokens):
        print(f"\n{tokens} tokens a GPU\n")
        print("| GPUs | Transport | NVLink, MB | Network, MB | GEMMs, us | Packing, us | Links, us | All layers, ms |")
        for ranks in SIZES:
            gemms, both = experts_microseconds(ranks, tokens), tokens * (MESSAGE + REPLY) / 1e3  # kB, over GB/s, is us
            for transport in transports(ranks, tokens):
                arriving, near, far = messages(ranks, transport)
                links = both * max(near / rates.nvlink, far / rates.network) + 2 * rates.latency[ranks > NODE]
                packing = (2 * tokens * REPLY / 1e3 + both * (2 * arriving + CONFIG.top_k)) / rates.packing
                cells = [f"{both * count / 1e3:.1f}" for count in (near, far)]
                cells += [f"{t:.0f}" for t in (gemms, packing, links)]
                total = LAYERS * (gemms + packing + links) / 1e3
                print(f"| {ranks} | `{transport}` | {' | '.join(cells)} | {total:.0f} |", flush=True)
    print("\n| GPUs | Weights, GiB | Workspace, GiB | Shared memory, GiB |")
    for ranks in SIZES:
        buffer = BufferSizes(ranks, CONFIG.max_tokens, CONFIG.hidden, CONFIG.top_k, by_slot=False)
        workspace = GroupPipeline.workspace_bytes(CONFIG, ranks, has_own_memory=ranks == NODE)
        symmetric = (buffer.nbytes(DISPATCH) + buffer.nbytes(COMBINE)) * (ranks == NODE)
        sizes = LAYERS * EXPERT * CONFIG.num_experts // ranks, workspace, symmetric
        print(f"| {ranks} | {' | '.join(f'{size / GIB:.1f}' for size in sizes)} |")


if __name__ == "__main__":
    main()
