"""`moe-runtime bench dispatch`, on Ray actors and under torchrun."""

import json
import os
import subprocess
import sys

import pytest
import torch

from moe_runtime.bench import report


def bench(*args, launcher=(), gpu=False, **options):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", **({} if gpu else {"CUDA_VISIBLE_DEVICES": ""})}
    command = sys.executable, *launcher, "-m", "moe_runtime", "bench", *args
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240, **options)


def test_ray_actors_time_each_transport(device, tmp_path, capsys):
    gpu = device.type == "cuda"
    done = bench("dispatch", "--ranks=2", "--json", *["--only=qwen3"] * gpu, gpu=gpu, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    assert results == json.loads((tmp_path / "bench-results/dispatch.json").read_text())
    timed, skipped = {case["transport"] for case in results["cases"]}, set(results["skipped"])
    assert timed | skipped == {"collective", "peer", "deepep"} and skipped <= {"deepep"}
    assert results["ranks_share_a_gpu"] == (gpu and torch.cuda.device_count() < 2)
    for case in results["cases"]:
        assert 0 < case["dispatch_bytes"] < case["round_trip_bytes"] and case["round_trip_us"] > 0
        assert case["replayed"] == (gpu and "masked" in case["name"] and case["transport"] != "deepep")
    report.print_dispatch(results)
    assert "2 ranks on 1 node" in capsys.readouterr().out


def test_under_torchrun_rank_0_reports(tmp_path):
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"
    done = bench("dispatch", "--dispatcher=peer", "--only=masked", launcher=launcher, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("tiny, masked, 16 tokens | peer") == 1


@pytest.mark.parametrize(
    "args, message",
    [(["dispatch", "--dispatcher=local"], "--dispatcher is 'local'"), (["layer", "--ranks=2"], "only it takes")],
)
def test_bad_options_are_named(args, message, tmp_path):
    done = bench(*args, cwd=tmp_path)
    assert done.returncode == 1 and message in done.stderr
