"""A `Cluster` whose rank reserves a GPU. test_cluster.py runs it, as it does two_nodes.py."""

import os
import signal
import sys
from functools import partial

import pytest
import ray
import torch

from moe_runtime import Cluster, RankError, load_model


class Model:
    def __init__(self, folder, group, device):
        self.model = load_model(folder, group, device=device)

    @torch.no_grad()
    def logits(self):
        return self.model.device.type, self.model(torch.arange(9, device=self.model.device)[None]).logits.tolist()


if __name__ == "__main__":
    ray.init("local", num_cpus=2, num_gpus=1, object_store_memory=80 << 20, include_dashboard=False)
    worker = partial(Model, sys.argv[1])
    want = [worker(None, torch.device("cuda", 0)).logits()]
    with Cluster(worker, 1) as cluster:
        assert cluster.call("logits") == want
        with pytest.raises(RuntimeError, match="and 0 GPU free"):
            Cluster(worker, 1, wait=1)
        os.kill(cluster.processes[0][1], signal.SIGKILL)
        with pytest.raises(RankError, match="rank 0 has died"):
            cluster.call("logits")
        cluster.reform()
        assert cluster.call("logits") == want
