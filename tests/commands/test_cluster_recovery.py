"""`Cluster.recover` and `Cluster.refill`, with a user's own worker on real Ray nodes."""

import gc
import itertools
import os
import re
import threading
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

import moe_runtime
from helpers import float_weights, same_bits, tokens
from moe_runtime import Cluster, Experts, RankError, regroup
from tiny_models import save_checkpoint

pytest.importorskip("ray")

from moe_runtime.testing import local_cluster

ROUNDS = int(os.environ.get("MOE_RUNTIME_FAULTS", 10))


def worker_class():
    """Ray sends a local class by value, so the ranks need not import the tests."""

    class Worker:
        """Each expert has two copies, so one rank can be lost without a checkpoint."""

        def __init__(self, weights, group, device, dispatcher="auto", **options):
            gc.freeze()
            self.dispatcher = dispatcher
            if group:
                options |= {"placement": [[0, 1, 2], [0, 3, 4], [1, 2, 3, 4]], "dispatcher": dispatcher}
            self.layer = Experts.from_weights(*weights, group, batch_invariant=True, max_tokens=8, **options)

        def regroup(self, group, joining):
            regroup(self.layer, group, spare_slots=5 * bool(group), joining=joining, dispatcher=self.dispatcher)

        def run(self, batch, fails=False):
            return self.layer(*batch) if not fails else 1 / 0

        def run_to_a_barrier(self, batch, layout, fails):
            with mock.patch("moe_kernels.reference.barrier", side_effect=MemoryError) if fails else nullcontext():
                return self.layer(*batch, layout=layout)

        def transport(self):
            return self.layer.dispatcher

        def hang(self):
            threading.Event().wait()

    return Worker


def fails(cluster, method, args, **options):
    with pytest.raises(RankError) as caught:
        cluster.call_each(method, args, **options)
    return caught.value.rank, caught.value.lost


def usage(cluster):
    processes = [psutil.Process(pid) for _, pid in cluster.processes]
    return torch.tensor([[p.memory_info().rss / 2**20, p.num_fds(), p.num_threads()] for p in processes])


def mapped_buffers(cluster):
    maps = [entry for _, pid in cluster.processes for entry in psutil.Process(pid).memory_maps()]
    return sum(Path(entry.path).name.startswith("moe-runtime-") for entry in maps)


def test_a_cluster_survives_errors_and_a_lost_node_in_place_and_restarts_if_a_survivor_is_stuck():
    weights, batch, kind = float_weights(5, 128, 128), tokens(6, 128, 5, 2), worker_class()
    want = Experts.from_weights(*weights, batch_invariant=True)(*batch)
    blank = partial(kind, [torch.zeros_like(weight) for weight in weights])

    def is_right():
        return all(same_bits(got, want) for got in cluster.call("run", batch))

    with local_cluster(nodes=3) as nodes, Cluster(partial(kind, weights), 3, nodes.address, timeout=5) as cluster:
        first, sizes = cluster.processes, []
        for number in range(ROUNDS):  # the other two are left waiting in an exchange
            assert fails(cluster, "run", [(batch, rank == number % 3) for rank in range(3)]) == (number % 3, False)
            cluster.recover()
            assert cluster.processes == first and is_right()
            sizes.append(usage(cluster))
        megabytes, descriptors, threads = (sizes[-1] - sizes[2]).amax(0).tolist()
        print(f"over {ROUNDS - 3} recoveries: {megabytes:+.1f} MiB, {descriptors:+g} descriptors, {threads:+g} threads")
        assert megabytes < 10 and descriptors < 6 and threads < 6

        nodes.kill_node(nodes.node_of(cluster, 0))
        assert fails(cluster, "run", [(batch,)] * 3) == (0, True)
        with pytest.raises(RuntimeError, match="2 ranks are left; min_ranks is 3"):
            cluster.recover(min_ranks=3)
        cluster.recover()
        assert cluster.processes == first[1:] and is_right()

        assert not cluster.refill(partial(kind, None))  # there is no node for it yet
        nodes.add_node()
        with pytest.raises(RuntimeError, match="a replacement could not start"):
            while not cluster.refill():
                time.sleep(0.1)
        while not cluster.refill(blank):
            assert is_right()
            time.sleep(0.1)
        assert cluster.processes[1:] == first[1:] and is_right()

        assert fails(cluster, "hang", [()] * 3, timeout=1)[1]
        with pytest.raises(RankError, match=r"did not answer within 5 s \(leaving the group\)"):
            cluster.recover()
        cluster.reform()
        assert set(first).isdisjoint(cluster.processes) and is_right()


@pytest.mark.parametrize("dispatcher, cpus", [("peer", [3]), ("hierarchical", [2, 1])])
def test_survivors_that_wait_in_shared_memory_are_freed_long_before_their_timeout(dispatcher, cpus):
    weights, batch = float_weights(5, 128, 128), tokens(6, 128, 5, 2)
    want = Experts.from_weights(*weights, batch_invariant=True)(*batch)
    worker = partial(worker_class(), weights, dispatcher=dispatcher, timeout=300)

    def is_right(ranks):
        has_bits = all(same_bits(got, want) for got in cluster.call("run", batch))
        return has_bits and cluster.call("transport") == [dispatcher] * ranks

    def recovers(ranks):
        start = time.monotonic()
        cluster.recover()
        print(f"{dispatcher}: {ranks} ranks after {time.monotonic() - start:.2f} s")
        return is_right(ranks)

    with local_cluster(nodes=1, cpus=cpus[0]) as nodes:
        for count in cpus[1:]:
            nodes.add_node(count)
        with Cluster(worker, 3, nodes.address, timeout=10) as cluster:
            cluster.call("run", batch)  # the first call makes the buffers
            first, mapped = cluster.processes, mapped_buffers(cluster)
            for rank, layout in itertools.product(range(3), ("contiguous", "masked")):
                arguments = [(batch, layout, other == rank) for other in range(3)]
                assert fails(cluster, "run_to_a_barrier", arguments) == (rank, False)
                assert recovers(3) and cluster.processes == first
            assert mapped_buffers(cluster) == mapped > 0  # the old groups' are freed
            victim = next(rank for rank in range(3) if nodes.node_of(cluster, rank) == 0)  # it has a neighbour
            nodes.kill(cluster, victim)
            assert fails(cluster, "run", [(batch,)] * 3)[1]
            assert recovers(2) and set(cluster.processes) == set(first) - {first[victim]}
            while not cluster.refill():
                time.sleep(0.1)
            assert is_right(3)


def test_ray_keeps_no_record_of_the_ranks_calls():
    """A recorded call comes last, so the others would have been reported by then."""
    import ray

    def recorded():
        return {event.task_info.name for event in ray._private.state.state._get_all_task_events()} - {""}  # the driver

    with local_cluster() as nodes, Cluster(lambda *_: [], 1, nodes.address) as cluster:
        assert cluster.call("copy") == [[]]
        cluster.check()
        ray.get(cluster._actors[0].where.options(name="last", enable_task_events=True).remote())
        deadline = time.monotonic() + 30
        while "last" not in recorded() and time.monotonic() < deadline:
            time.sleep(0.1)
        assert recorded() == {"last"}


@pytest.mark.slow
def test_the_docs_example_goes_on_after_a_kill(tmp_path):
    (code,) = re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/recovery.md").read_text(), re.DOTALL
    )
    exec(code, names := {"__name__": "__main__", "moe_runtime": moe_runtime, "torch": torch})
    worker = partial(names["Worker"], folder := save_checkpoint(tmp_path))
    with local_cluster() as nodes, Cluster(worker, 2, nodes.address) as cluster:
        want = names["next_token"](cluster, folder, [1, 2])
        nodes.kill(cluster, 0)
        assert names["next_token"](cluster, folder, [1, 2]) == want and cluster.ranks == 1
        while cluster.ranks == 1:
            time.sleep(0.5)
            assert names["next_token"](cluster, folder, [1, 2]) == want
