"""Estimates DeepSeek-V3's routed experts on 8 to 256 GPUs, from one H100: python benchmarks/estimate.py.

It times one rank's GEMMs and counts its bytes. The links' rates are assumed, and `--help` lists them.
With `--gemms` it takes the times of an earlier run, and needs no GPU.
"""

import argparse
from functools import cache, partial

import torch

from moe_dispatch.collective.message import message_bytes
from moe_dispatch.hierarchical.node import buffer_bytes
from moe_dispatch.hierarchical.routes import Routes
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
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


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
    ours, has_normal_mode = ["collective", "hierarchical"], ranks <= 160
    if tokens == CONFIG.max_decode_tokens:
        return [*ours, "deepep-low-latency" if has_normal_mode else "deepep-elastic"]
    return ours + ["deepep"] * has_normal_mode


@cache
def destinations(count: int) -> float:
    """The mean number that a token visits, of so many ranks or nodes."""
    owners = routing(65536).long() // (CONFIG.num_experts // count)
    return float(torch.zeros(len(owners), count, device=DEVICE).scatter_(1, owners, 1).sum(1).mean())


def messages(ranks: int, transport: str, masked: bool) -> tuple[float, float, float]:
    """The mean number of messages for one token: that arrive with it, over NVLink, and over the network."""
    arriving = CONFIG.top_k if transport == "deepep-low-latency" else destinations(ranks)
    if transport in ("deepep", "hierarchical"):  # these cross the network once for each node, and spread out there
        nodes = ranks // NODE if masked else destinations(ranks // NODE)
        return arriving, arriving * (NODE - 1) / NODE, nodes * (ranks - NODE) / ranks
    sent = ranks if masked and transport == "collective" else arriving
    return arriving, sent * (NODE - 1) / ranks, sent * (ranks - NODE) / ranks


def packed_bytes(ranks: int, transport: str, masked: bool, arriving: float) -> float:
    """What a token moves in a GPU's own memory."""
    total = 2 * REPLY + (MESSAGE + REPLY) * (2 * arriving + CONFIG.top_k)
    if transport == "collective" and masked:
        return total + REPLY * (ranks - arriving)  # the replies to padding are written too
    if transport != "hierarchical":
        return total
    nodes = destinations(ranks // NODE)
    padded = ranks // NODE if masked else nodes
    relayed = MESSAGE * (nodes + arriving) + REPLY * (padded + nodes)
    own_node = 2 * (MESSAGE + REPLY) * padded * NODE / ranks  # the all-to-all copies these
    return total + relayed + own_node


def print_times(tokens: int, gemm_times: list[float], rates: argparse.Namespace) -> None:
    print(f"\n{tokens} tokens a GPU\n")
    print("| GPUs | Transport | NVLink, MB | Network, MB | GEMMs, us | Packing, us | Links, us | All layers, ms |")
    masked, both = tokens == CONFIG.max_decode_tokens, tokens * (MESSAGE + REPLY) / 1e3  # kB, over GB/s, is us
    for ranks, gemms in zip(SIZES, gemm_times, strict=True):
        for transport in transports(ranks, tokens):
            arriving, near, far = messages(ranks, transport, masked)
            links = both * max(near / rates.nvlink, far / rates.network) + 2 * rates.latency[ranks > NODE]
            if transport == "hierarchical":  # its levels take turns, and each phase has a header
                links = both * (near / rates.nvlink + far / rates.network) + 2 * rates.latency[0] + 4 * rates.latency[1]
            packing = tokens * packed_bytes(ranks, transport, masked, arriving) / 1e3 / rates.packing
            cells = [f"{both * count / 1e3:.1f}" for count in (near, far)]
            cells += [f"{t:.0f}" for t in (gemms, packing, links)]
            total = LAYERS * (gemms + packing + links) / 1e3
            print(f"| {ranks} | `{transport}` | {' | '.join(cells)} | {total:.0f} |", flush=True)


def print_memory() -> None:
    print("\n| GPUs | Weights, GiB | Workspace, GiB | Symmetric buffers, GiB |")
    shape = CONFIG.max_tokens, CONFIG.hidden, CONFIG.top_k, False
    for ranks in SIZES:
        buffer, routes = BufferSizes(ranks, *shape), Routes([rank // NODE for rank in range(ranks)], 0)
        workspace = GroupPipeline.workspace_bytes(CONFIG, ranks, has_own_memory=ranks == NODE)
        parts = map(buffer.nbytes, (DISPATCH, COMBINE)) if ranks == NODE else buffer_bytes(routes, *shape)
        sizes = LAYERS * EXPERT * CONFIG.num_experts // ranks, workspace, sum(parts)
        print(f"| {ranks} | {' | '.join(f'{size / GIB:.1f}' for size in sizes)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--nvlink", type=float, default=360, help="GB/s out of a GPU, within a node")
    parser.add_argument("--network", type=float, default=45, help="GB/s out of a GPU, between nodes")
    parser.add_argument("--latency", type=float, nargs=2, default=(10, 20), help="us one way, within and between nodes")
    parser.add_argument("--packing", type=float, default=2700, help="GB/s, as `bench packing` measures")
    parser.add_argument("--gemms", type=float, nargs=2 * len(SIZES), help=f"us on {SIZES} GPUs: decode, then prefill")
    rates = parser.parse_args()
    if not rates.gemms and (reason := unsupported_reason(DEVICE) if DEVICE.type == "cuda" else "there is no GPU"):
        parser.error(f"without --gemms it times the CUDA kernels, and {reason}")
    torch.manual_seed(0)
    for index, tokens in enumerate((CONFIG.max_decode_tokens, CONFIG.max_tokens)):
        given = rates.gemms and rates.gemms[index * len(SIZES) :][: len(SIZES)]
        print_times(tokens, given or [experts_microseconds(ranks, tokens) for ranks in SIZES], rates)
    print_memory()


if __name__ == "__main__":
    main()
