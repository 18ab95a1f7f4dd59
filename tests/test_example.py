import os
import subprocess
import sys
from pathlib import Path


def test_the_layer_example_runs_under_torchrun(device, tmp_path):
    ranks, hidden_gpus = (1, {}) if device.type == "cuda" else (2, {"CUDA_VISIBLE_DEVICES": ""})
    options = f"--nproc-per-node={ranks}", "--standalone", "--local-addr=127.0.0.1"
    command = sys.executable, "-m", "torch.distributed.run", *options, Path(__file__).parents[1] / "examples/layer.py"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", **hidden_gpus}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120)
    assert f"rank {ranks - 1} on {device}: prefill [{100 * ranks}, 512], decode [8, 512]" in done.stdout, done.stderr
    assert done.returncode == 0
