import os
import subprocess
import sys
from pathlib import Path


def torchrun(script, *args, ranks, folder, on_gpu=False):
    options = f"--nproc-per-node={ranks}", "--standalone", "--local-addr=127.0.0.1"
    command = sys.executable, "-m", "torch.distributed.run", *options, Path(__file__).parents[2] / script, *args
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    environment |= {} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_layer_example_runs_under_torchrun(device, tmp_path):
    ranks = 1 if device.type == "cuda" else 2
    out = torchrun("examples/layer.py", ranks=ranks, folder=tmp_path, on_gpu=device.type == "cuda")
    assert f"rank {ranks - 1} on {device}: prefill [{100 * ranks}, 512], decode [8, 512]" in out


def test_the_dispatcher_example_runs_under_torchrun(tmp_path):
    assert "rank 1 over AllGatherDispatcher: [11, 256]" in torchrun(
        "examples/own_dispatcher.py", ranks=2, folder=tmp_path
    )
