"""Starts the ranks, and runs each check on them."""

from collections import Counter
from typing import Any

from moe_dispatch.choice import NAMES
from moe_runtime.cluster.commands import CommandCluster, Report, started_ranks
from moe_runtime.cluster.watch import RankError
from moe_runtime.doctor import verdicts
from moe_runtime.doctor.rank import DoctorRank, Link

TRANSPORTS = [name for name in NAMES if name not in ("auto", "local")]
_SECONDS = 900.0  # for one check, in which a GPU may have to compile the kernels


def examine(ranks: int, address: str | None, report: Report) -> dict[str, Any]:
    with started_ranks(DoctorRank, ranks, report, address) as cluster:
        return examine_ranks(cluster, report)


def examine_ranks(cluster: CommandCluster, report: Report) -> dict[str, Any]:
    """The findings, as JSON takes them. All is well if `fixes` is empty."""
    report("Timing the links", 0, 1)
    try:
        machines, topologies = map(list, zip(*cluster.call("describe", timeout=_SECONDS), strict=True))
    except RankError as error:  # in the group's first exchange
        hint = "Check that the nodes reach each other on every port of the interface in NCCL_SOCKET_IFNAME"
        raise RuntimeError(f"the ranks cannot exchange anything: {error}. {hint}") from error
    sizes = list(Counter(topologies[0].nodes).values())
    within: list[Link] = cluster.call("time_links", False, timeout=_SECONDS) if max(sizes) > 1 else []
    between: list[Link] = cluster.call("time_links", True, timeout=_SECONDS) if len(sizes) > 1 else []
    report("Timing the links", 1, 1)
    nvlink, rdma = verdicts.nvlink(machines, topologies[0], within), verdicts.rdma(machines, between)
    fixes = [*verdicts.general_fixes(machines, topologies[0]), *nvlink.fixes, *rdma.fixes]

    states, is_broken = {}, False
    for done, name in enumerate(["auto", *TRANSPORTS]):
        report("Checking the transports", done, 1 + len(TRANSPORTS), name)
        try:
            if is_broken:  # the other ranks may be stuck in the check that failed
                cluster.reform()
            states[name], is_broken = _check(cluster, name), False
        except RuntimeError as error:
            states[name], is_broken = f"failed: {error}", True
            lost = isinstance(error, RankError) and error.lost
            fixes.append(f"{name!r} {'lost a rank' if lost else 'failed its check'}, so do not use it here: {error}")
    return {
        "ranks": len(machines),
        "ranks on each node": sizes,
        "devices": sorted({machine.device for machine in machines}),
        "within a node": _figures(within),
        "between nodes": _figures(between),
        "nvlink": nvlink.state,
        "rdma": rdma.state,
        "transports": states,
        "fixes": fixes,
    }


def _check(cluster: CommandCluster, name: str) -> str:
    if name == "auto":
        return f"picks {cluster.call('automatic', timeout=_SECONDS)[0]}"
    if reason := cluster.call("unavailable", name, timeout=_SECONDS)[0]:
        return f"unavailable: {reason}"
    cluster.call("conform", name, timeout=_SECONDS)
    return "passed"


def _figures(links: list[Link]) -> dict[str, float] | None:
    if not links:
        return None
    return {"microseconds": max(link.seconds for link in links) * 1e6, "GB/s": verdicts.gb_per_second(links)}
