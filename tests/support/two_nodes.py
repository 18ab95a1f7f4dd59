"""A `Cluster` on two Ray nodes of this machine. test_cluster.py runs it, to trace its connections."""

import re
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import ray
import torch
import torch.distributed as dist

import moe_runtime
from moe_runtime import Cluster, RankError, load_model
from moe_runtime.testing import local_cluster


class Model:
    def __init__(self, folder, group, device):
        self.folder, self.group, self.device = folder, group, device

    @torch.no_grad()
    def logits(self, tokens):
        return load_model(self.folder, self.group, batch_invariant=True)(torch.tensor([tokens])).logits

    def two_steps(self):
        from moe_runtime.loading.hollow import read_model
        from moe_runtime.training.data import Sequence
        from moe_runtime.training.settings import Settings
        from moe_runtime.training.trainer import Trainer

        settings = Settings(batch_size=4, sequence_length=16, learning_rate=1e-3)
        trainer = Trainer(read_model(self.folder), settings, self.group, self.device)
        batch = [Sequence(np.arange(17, dtype="<i4") * step, np.ones(16, bool)) for step in range(1, 5)]
        return [trainer.step(batch)[name] for name in ("gradient_norm", "loss")]


class Adder:
    def __init__(self, group, device):
        self.group = group

    def total(self, number):
        dist.all_reduce(total := torch.tensor(10 // number), group=self.group)
        return int(total), ray.get_runtime_context().get_node_id()

    def sleep(self, seconds):
        time.sleep(seconds)


def matches_one_rank(address, folder):
    alone, prompts = Model(folder, None, torch.device("cpu")), [([3, 1, 4, 1, 5][: 2 + rank],) for rank in range(4)]
    with Cluster(partial(Model, folder), 4, address) as cluster:
        for got, prompt in zip(cluster.call_each("logits", prompts), prompts, strict=True):
            assert torch.allclose(got, alone.logits(*prompt), atol=1e-5)
        (got, *others), want = cluster.call("two_steps"), alone.two_steps()
    print(f"gradient norm, and loss after a step: {got} on four ranks, {want} on one")
    assert others == [got] * 3 and got == pytest.approx(want, rel=0.01) and not ray.is_initialized()


def runs_the_docs_example(address, folder):
    (code,) = re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/clusters.md").read_text(), re.DOTALL
    )
    exec(
        code,
        names := {
            "__name__": "__main__",
            "moe_runtime": moe_runtime,
            "torch": torch,
            "name": folder,
            "address": address,
        },
    )
    assert [type(answer) for answer in names["answers"]] == [int, int]


def lost(cluster, call, message, seconds, is_lost=True):
    start = time.monotonic()
    with pytest.raises(RankError, match=message) as caught:
        call()
    assert caught.value.lost == is_lost and time.monotonic() - start < seconds
    with pytest.raises(RankError, match=message):
        cluster.call("sleep", 0)


def survives(nodes):
    ray.init(nodes.address, log_to_driver=False)
    for options, message in [({"ranks": 5}, "5 ranks need 1 CPU each"), ({"ranks": 1, "gpu": True}, "and 0 GPU free")]:
        with pytest.raises(RuntimeError, match=message):
            Cluster(Adder, wait=1, **options)
    with Cluster(Adder, 4, wait=3, timeout=4) as cluster:
        totals, homes = zip(*cluster.call("total", 5), strict=True)
        assert totals == (8,) * 4 and homes[0] == homes[1] != homes[2] == homes[3]
        cluster.call("sleep", 5)  # a busy rank still answers

        nodes.kill_node(1)
        lost(cluster, lambda: cluster.call("sleep", 20), "has died|did not answer", 15)
        cluster.reform(min_ranks=2)
        assert cluster.ranks == 2 and cluster.call("total", 5)[0][0] == 4
        lost(
            cluster, lambda: cluster.call_each("total", [(5,), (0,)]), r"rank 1 failed \(total\): .* by zero", 5, False
        )

        nodes.add_node()
        cluster.reform(min_ranks=2)
        assert cluster.ranks == 4 and cluster.call("total", 5)[3][0] == 8
        nodes.pause(cluster, 2)
        lost(cluster, lambda: cluster.call("total", 5, timeout=1), "rank 2 did not answer", 8)
    with Cluster(Adder, 1, cpus=2, wait=20) as cluster:  # what the last one held is free again
        lost(cluster, lambda: cluster.call("sleep", 60, timeout=1), "rank 0 did not answer within 1 s", 5)
    assert ray.is_initialized()


if __name__ == "__main__":
    with local_cluster(nodes=2, cpus=2) as nodes:
        matches_one_rank(nodes.address, sys.argv[1])
        runs_the_docs_example(nodes.address, sys.argv[1])
        survives(nodes)
