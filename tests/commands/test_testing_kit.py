"""`moe_runtime.testing`, as a user's tests would use it."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

import moe_runtime
from moe_dispatch.ep_group import EPGroup
from moe_runtime import Cluster, RankError

ray = pytest.importorskip("ray")


def test_the_docs_example_has_15_lines_and_passes_in_a_project_of_its_own(tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/testing.md").read_text(), re.DOTALL)
    assert len(code.splitlines()) <= 15
    (tmp_path / "test_example.py").write_text(code)
    done = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout + done.stderr


class Adder:
    def __init__(self, group, device):
        self.group, self.device = group, device

    def total(self):
        dist.all_reduce(total := torch.ones(1), group=self.group)
        return int(total)

    def nodes(self):
        return EPGroup.of(self.group, 60).topology(self.device).nodes


def test_each_fault_and_what_is_left_afterwards():
    variables, earlier = dict(os.environ), set(psutil.Process().children(recursive=True))
    with moe_runtime.testing.local_cluster(nodes=1, cpus=2) as nodes:
        folder = os.environ["RAY_TMPDIR"]
        assert nodes.add_node(cpus=1) == 1
        with Cluster(Adder, 3, nodes.address, wait=5) as cluster:
            homes = [nodes.node_of(cluster, rank) for rank in range(3)]
            assert sorted(homes) == [0, 0, 1] and cluster.call("nodes")[0] == [home != homes[0] for home in homes]
            for call, message in [
                (lambda: nodes.kill(cluster, 3), "rank is 3; it must be less than the cluster's 3 ranks"),
                (lambda: nodes.pause(cluster, -1), "rank is -1"),
                (lambda: nodes.kill(1, 1), "cluster has type int"),
                (lambda: nodes.kill_node(2), r"node is 2; it must be one of the live nodes, \[0, 1\]"),
                (moe_runtime.testing.local_cluster().__enter__, "this process is connected to Ray"),
            ]:
                with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
                    call()

            nodes.pause(cluster, 1)
            assert eventually(lambda: psutil.Process(cluster.processes[1][1]).status() == psutil.STATUS_STOPPED)
            nodes.resume(cluster, 1)
            assert cluster.call("total") == [3] * 3

            nodes.kill_node(0)  # the first node is no more special than the others
            with pytest.raises(RankError) as failure:
                cluster.call("total")
            assert failure.value.lost and homes[failure.value.rank] == 0
            with pytest.raises(ValueError, match="which has no live process on these nodes"):
                nodes.kill(cluster, homes.index(0))
            cluster.reform(min_ranks=1)
            assert cluster.ranks == 1 and nodes.node_of(cluster, 0) == 1
            nodes.pause(cluster, 0)
            started = set(psutil.Process().children(recursive=True)) - earlier
    assert len(started) > 3 and eventually(lambda: not any(map(is_alive, started)))
    assert dict(os.environ) == variables and not os.path.exists(folder) and not ray.is_initialized()
    with pytest.raises(RuntimeError, match="the local cluster has ended"):
        nodes.add_node()


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eventually(holds):
    deadline = time.monotonic() + 5
    while not holds() and time.monotonic() < deadline:
        time.sleep(0.05)
    return holds()


@pytest.mark.parametrize("options", [{"nodes": 0}, {"cpus": 0}, {"cpus": 1.5}])
def test_bad_sizes_are_named(options):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(options))} "):
        moe_runtime.testing.local_cluster(**options).__enter__()


def test_a_family_that_does_not_exist_writes_nothing(tmp_path):
    with pytest.raises(ValueError, match="no_such_moe"):
        moe_runtime.testing.save_tiny_model(tmp_path, "no_such_moe")
    assert not list(tmp_path.iterdir())
