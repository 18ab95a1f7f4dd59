"""Which GPU a rank's NCCL group takes. Only a machine with several could show it, so the arguments are recorded."""

import pytest
import torch
import torch.distributed as dist
from torch.torch_version import TorchVersion

from moe_runtime.cluster.here import join_local_group


@pytest.mark.parametrize(
    "release, gpus, bound",
    [("2.14.1", 3, None), ("2.15.0a0+git", 3, "cuda:2"), ("2.16.0+cu132", 3, "cuda:2"), ("2.16.0", 0, None)],
)
def test_a_survivor_with_a_new_rank_keeps_its_gpu(monkeypatch, tmp_path, release, gpus, bound):
    calls = []
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")
    monkeypatch.setattr(torch, "__version__", TorchVersion(release))
    monkeypatch.setattr(torch, "set_num_threads", lambda threads: None)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    monkeypatch.setattr(dist, "init_process_group", lambda backend, **options: calls.append(options))
    join_local_group(1, 2, str(tmp_path / "rendezvous"), gpus, seat=(2, 3))
    assert [(call["rank"], call["device_id"]) for call in calls] == [(1, bound and torch.device(bound))]
