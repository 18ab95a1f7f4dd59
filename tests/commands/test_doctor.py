"""`doctor --ranks`: on real Ray nodes, and its verdicts on hardware that is described to it."""

import json
import os
import subprocess
import sys

import pytest
import torch

from moe_dispatch.collective.dispatcher import CollectiveDispatcher
from moe_dispatch.topology import Topology
from moe_runtime.cli import doctor as command
from moe_runtime.cluster.commands import started_ranks
from moe_runtime.doctor import examination, machine, verdicts
from moe_runtime.doctor.machine import Machine
from moe_runtime.doctor.rank import DoctorRank, Link
from moe_runtime.testing import local_cluster

pytest.importorskip("ray")
DOCTOR = sys.executable, "-m", "moe_runtime", "doctor"


class Damaging(DoctorRank):
    """Rank 1's `collective` makes its results 3% too large."""

    def conform(self, dispatcher):
        combine = CollectiveDispatcher.finish_combine
        if dispatcher == "collective" and self._group.rank() == 1:
            CollectiveDispatcher.finish_combine = lambda self, handle, out: (
                combine(self, handle, out),
                out.mul_(1.03),
            )[0]
        super().conform(dispatcher)


def test_a_transport_with_wrong_results_is_named_and_the_others_are_still_checked():
    with local_cluster(nodes=1, cpus=2) as nodes:
        nodes.add_node(cpus=1)
        with started_ranks(Damaging, 3, lambda *_: None, nodes.address) as cluster:
            found = json.loads(json.dumps(examination.examine_ranks(cluster, lambda *_: None)))
    states, (fix,) = found["transports"], found["fixes"]
    assert fix.startswith("'collective' failed its check, so do not use it here: rank 1 failed") and "OVER" in fix
    assert states["hierarchical"] == "passed" and states["auto"] == "picks hierarchical"
    assert "the ranks are on 2 nodes" in states["peer"] and states["deepep"].startswith("unavailable")
    assert sorted(found["ranks on each node"]) == [1, 2] and found["rdma"].endswith("over TCP, through lo")
    assert all(0 < found[name]["GB/s"] < 200 for name in ("within a node", "between nodes"))
    assert command._cluster_lines(found)[-1].startswith("to fix              'collective' failed")


@pytest.mark.slow
def test_the_command_passes_every_transport_of_one_machine(device):
    environment = os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if device.type == "cpu" else {})
    done = subprocess.run([*DOCTOR, "--ranks", "2", "--json"], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "warning from" not in done.stderr
    found = json.loads(done.stdout)["cluster"]
    assert [found["transports"][name] for name in ("collective", "peer", "hierarchical")] == ["passed"] * 3
    assert found["between nodes"] is None and not found["fixes"]


def test_something_to_fix_is_exit_code_1_and_an_address_needs_ranks(monkeypatch, capsys):
    monkeypatch.setattr(examination, "examine", lambda *_: {"fixes": ["this"]})
    monkeypatch.setattr(command, "_cluster_lines", lambda found: found["fixes"])
    with pytest.raises(command.typer.Exit) as stop:
        command.doctor(ranks=2)
    assert stop.value.exit_code == 1 and capsys.readouterr().out.endswith("\nthis\n")
    with pytest.raises(ValueError, match="--address is given without --ranks"):
        command.doctor(address="auto")


def test_a_machines_ports_limits_and_counters_are_read(tmp_path, monkeypatch):
    files = {
        "sys/class/infiniband/mlx5_0/ports/1/state": "4: ACTIVE\n",
        "sys/class/infiniband/mlx5_0/ports/1/counters/port_xmit_data": "1000\n",
        "sys/class/infiniband/mlx5_1/ports/1/state": "1: DOWN\n",
        "sys/class/infiniband/mlx5_1/ports/1/counters/port_xmit_data": "N/A (no PMA)\n",
        "sys/class/infiniband/efa_0/ports/1/state": "4: ACTIVE\n",
        "sys/class/infiniband/efa_0/ports/1/hw_counters/tx_bytes": "7\n",
        "dev/infiniband/uverbs0": "",
        "proc/self/status": "CapEff:\t0000000000004000\n",
    }
    monkeypatch.setattr(machine.resource, "getrlimit", lambda _: (65536, 65536))
    bare = machine.describe(torch.device("cpu"), tmp_path)
    assert (bare.rdma_ports, bare.has_rdma_files, bare.locked_bytes, bare.shm_bytes) == ([], False, 65536, 0)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("NCCL_NET", "Socket")
    found = machine.describe(torch.device("cpu"), tmp_path)
    assert found.rdma_ports == ["efa_0:1", "mlx5_0:1"] and found.has_rdma_files and found.locked_bytes is None
    assert found.rdma_switch == "NCCL_NET=Socket" and machine.sent_bytes(tmp_path)[1] == 4007


GOOD = Machine("a", "the same", "H100", None, ["mlx5_0:1"], True, True, None, 1 << 34, None)
LINKED = Topology([0, 0], None, None)


def link(gb_s=40.0, tcp=0.0, rdma=0.0):
    return Link(2e-5, 1.0, int(gb_s * 1e9), "eth0", tcp, rdma)


@pytest.mark.parametrize(
    "change, fix",
    [
        ({"has_verbs": False}, "on b: libibverbs is missing"),
        ({"has_rdma_files": False}, "on b: the ranks cannot open /dev/infiniband"),
        ({"rdma_ports": [], "has_rdma_files": False}, "on b: no RDMA port is active"),
        ({"locked_bytes": 65536}, "on b: a rank may pin only 64 KiB"),
        ({"rdma_switch": "NCCL_IB_DISABLE=1"}, "on b: NCCL_IB_DISABLE=1 turns RDMA off"),
        ({}, "NCCL chose TCP although RDMA seems ready"),
    ],
)
def test_bytes_over_tcp_are_traced_to_their_cause(change, fix):
    state, (found,) = verdicts.rdma([GOOD, GOOD._replace(host="b", **change)], [link(tcp=1.02)] * 2)
    assert state == "not in use: the bytes went over TCP, through eth0" and found.startswith(fix)


def test_only_counted_bytes_show_rdma_and_only_a_rate_shows_nvlink():
    for links, state in [
        ([link(rdma=8)] * 2, "in use"),
        ([link(rdma=8), link()], "unknown"),
        ([link(rdma=8, tcp=3)] * 2, "unknown"),
        ([link(rdma=8), link(tcp=1)], "not in use"),
    ]:
        assert verdicts.rdma([GOOD] * 2, links).state.startswith(state)
    assert verdicts.nvlink([GOOD], LINKED, [link(300), link(0)]) == ("in use: 300 GB/s is more than PCIe carries", ())
    assert "NCCL_P2P_DISABLE" in verdicts.nvlink([GOOD], LINKED, [link(300), link(20)]).fixes[0]
    apart = LINKED._replace(no_node_nvlink_reason="on rank 0, there is no NVLink to rank 1")
    assert verdicts.nvlink([GOOD], apart, [link(20)]).fixes[0].startswith("on rank 0, there is no NVLink")
    assert not verdicts.nvlink([GOOD], LINKED._replace(shares_a_gpu=True), [link(2)]).fixes


def test_other_versions_small_shared_memory_and_separate_containers_are_named():
    assert not verdicts.general_fixes([GOOD] * 2, LINKED)
    machines = [GOOD._replace(shm_bytes=64 << 20), GOOD._replace(host="b", versions="another", shm_bytes=64 << 20)]
    shm, versions, containers = verdicts.general_fixes(machines, LINKED._replace(no_node_sharing_reason="apart"))
    assert shm.startswith("on a, b: /dev/shm has 64 MiB") and versions.startswith("on b: it has another")
    assert "one container" in containers
