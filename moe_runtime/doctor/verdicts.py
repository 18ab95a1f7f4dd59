"""From what the ranks have found to what is in use, and what to fix."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from moe_dispatch.topology import Topology
from moe_runtime.doctor.machine import Machine
from moe_runtime.doctor.rank import Link

_PCIE_GB_S = 64  # the most that 16 lanes of PCIe 5 carry each way
_GIB = 1 << 30


class Verdict(NamedTuple):
    state: str
    fixes: tuple[str, ...] = ()


def gb_per_second(links: list[Link]) -> float:
    """Out of the slowest rank that sends anything."""
    return min(link.large_bytes / link.large_seconds for link in links if link.large_bytes) / 1e9


def _by_host(findings: Iterable[tuple[str, str]]) -> tuple[str, ...]:
    """One line for each finding, with the hosts that have it."""
    hosts: dict[str, dict[str, None]] = {}
    for host, finding in findings:
        hosts.setdefault(finding, {})[host] = None
    return tuple(f"on {', '.join(names)}: {finding}" for finding, names in hosts.items())


def general_fixes(machines: list[Machine], topology: Topology) -> tuple[str, ...]:
    def findings(machine: Machine) -> Iterator[str]:
        if machine.versions != machines[0].versions:
            yield f"it has {machine.versions}, and rank 0 has {machines[0].versions}. Install the same on every node"
        if machine.no_kernels_reason:
            yield f"the experts run on the slow PyTorch reference, because {machine.no_kernels_reason}"
        if machine.device != "CPU" and machine.shm_bytes < _GIB:
            yield f"/dev/shm has {machine.shm_bytes >> 20} MiB, and NCCL can run out of it. Give it 1 GiB or more"

    fixes = _by_host((machine.host, finding) for machine in machines for finding in findings(machine))
    if (reason := topology.no_node_sharing_reason) and not any(machine.no_kernels_reason for machine in machines):
        fixes += (f"only 'collective' can run, because {reason}. Put all ranks of a node in one container",)
    return fixes


def nvlink(machines: list[Machine], topology: Topology, links: list[Link]) -> Verdict:
    """`links` are those within the nodes."""
    if machines[0].device == "CPU":
        return Verdict("not used: the ranks are on the CPU")
    if not links:
        return Verdict("not used: each node has one rank")
    if topology.shares_a_gpu:
        return Verdict("not measured: ranks share a GPU")
    if (rate := gb_per_second(links)) > _PCIE_GB_S:
        return Verdict(f"in use: {rate:.0f} GB/s is more than PCIe carries")
    if topology.no_node_nvlink_reason and not topology.no_node_sharing_reason:
        fix = f"{topology.no_node_nvlink_reason}. See `nvidia-smi topo -m`, and whether the fabric manager runs"
    else:
        fix = "a node's GPUs exchange no faster than over PCIe. Unset NCCL_P2P_DISABLE; see `nvidia-smi nvlink -s`"
    return Verdict(f"not in use: {rate:.3g} GB/s within a node", (fix,))


def _rdma_obstacles(machine: Machine) -> Iterator[str]:
    if machine.rdma_switch:
        yield f"{machine.rdma_switch} turns RDMA off. Unset it"
    if not machine.rdma_ports:
        yield "no RDMA port is active. See `ibstat`"
    elif not machine.has_rdma_files:
        yield "the ranks cannot open /dev/infiniband. Give the container the RDMA devices; in Kubernetes, as a resource"
    if not machine.has_verbs:
        yield "libibverbs is missing. Install libibverbs1 and ibverbs-providers"
    if machine.locked_bytes is not None and machine.locked_bytes < _GIB:
        limit = machine.locked_bytes >> 10
        yield f"a rank may pin only {limit} KiB. Set `ulimit -l unlimited`, or give the process IPC_LOCK"


def rdma(machines: list[Machine], links: list[Link]) -> Verdict:
    """`links` are those between the nodes. Other programs can add to a counter, but never take from it."""
    if not links:
        return Verdict("not used: the ranks are on one node")
    over_tcp = [(machine, link) for machine, link in zip(machines, links, strict=True) if link.through_interface > 0.5]
    interfaces = ", ".join(sorted({link.interface for _, link in over_tcp}))
    if machines[0].device == "CPU":
        return Verdict(f"not used: on the CPU, gloo sends over TCP{f', through {interfaces}' * bool(over_tcp)}")
    if not over_tcp:
        if all(link.through_rdma > 0.5 for link in links):
            return Verdict("in use: the RDMA ports counted the bytes")
        return Verdict("unknown: the bytes did not go over TCP, but no RDMA port's counter shows them")
    if all(link.through_rdma > 0.5 for _, link in over_tcp):
        return Verdict(f"unknown: both the RDMA ports and {interfaces} were busy. Run it again on idle nodes")
    fixes = _by_host((machine.host, obstacle) for machine in machines for obstacle in _rdma_obstacles(machine))
    unexplained = "NCCL chose TCP although RDMA seems ready. Run with NCCL_DEBUG=INFO, and check NCCL_IB_HCA"
    return Verdict(f"not in use: the bytes went over TCP, through {interfaces}", fixes or (unexplained,))
