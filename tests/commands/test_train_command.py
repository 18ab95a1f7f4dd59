"""Training in processes of its own: the command over a real Ray, kills, and the torchrun example."""

import contextlib
import json
import os
import re
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from moe_runtime.training.folder import RunFolder
from tiny_models import save_checkpoint
from training_runs import logged, write_data

# Replaces a checkpoint, and is killed just before its Nth operation on a file.
KILLED_SAVE = """
import itertools, os, sys
from datetime import date
from pathlib import Path
from moe_runtime.training.folder import Origin, RunFolder, Settings
from moe_runtime.training.manifest import Place

origin = Origin(Settings(), date.today(), "", "", "", "")

def save(folder, step):
    folder.save(origin, step, lambda draft: {n: Place(n, 0, [(draft / n).write_text(str(step))], 0) for n in "ab"})

for moment in itertools.count():
    folder, events = RunFolder(Path(sys.argv[1], str(moment))), itertools.count()
    folder.claim()
    folder.begin(origin, 0)
    folder.append({"step": 1, "loss": 1})
    save(folder, 1)
    if not os.fork():
        changes = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir")
        sys.addaudithook(lambda event, _: event in changes and next(events) == moment and os.kill(os.getpid(), 9))
        save(folder, 2)
        os._exit(0)
    if os.wait()[1] != 9:
        break
"""


def test_a_kill_at_any_moment_of_a_save_leaves_a_whole_checkpoint(tmp_path):
    subprocess.run([sys.executable, "-c", KILLED_SAVE, tmp_path], check=True, timeout=60)
    latest = [RunFolder(path).latest() for path in sorted(tmp_path.iterdir(), key=lambda path: int(path.name))]
    assert all((folder / name).read_text() == str(step) for step, folder in latest for name in "ab")
    steps = [step for step, _ in latest]
    assert steps == sorted(steps) and steps.count(1) > 5 and steps.count(2) > 5


def kill_while_saving(command, checkpoints):
    """Kills the command and all its processes after one save, while the next has files but no name yet."""

    def is_saving():
        with contextlib.suppress(FileNotFoundError):
            return any(checkpoints.glob("step-*")) and any(
                path.stat().st_mtime_ns > min(old.stat().st_mtime_ns for old in checkpoints.glob("step-*"))
                for path in checkpoints.glob(".unfinished-*/*.safetensors")
            )

    while command.poll() is None:
        if is_saving():
            command.send_signal(signal.SIGSTOP)
            os.waitpid(command.pid, os.WUNTRACED)
            if is_saving():
                for process in (*psutil.Process(command.pid).children(recursive=True), command):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
                return
            command.send_signal(signal.SIGCONT)
        time.sleep(0.002)


@pytest.mark.slow
def test_the_command_killed_in_a_save_resumes_to_the_same_losses(tmp_path):
    pytest.importorskip("ray")
    model, data, output = save_checkpoint(tmp_path / "model"), write_data(tmp_path), tmp_path / "run"
    command = sys.executable, "-m", "moe_runtime", "train", "--model", model, "--data", data, "--output", output
    settings = "--learning-rate=3e-3", "--batch-size=3", "--sequence-length=24", "--save-every=3"
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:  # a killed command cannot remove Ray's files
        options = {"env": {**os.environ, "CUDA_VISIBLE_DEVICES": "", "TMPDIR": scratch}, "text": True}
        with subprocess.Popen([*command, *settings, "--ranks=2", "--steps=300"], **options) as first:
            kill_while_saving(first, output / "checkpoints")
    losses = logged(output)
    assert first.returncode == -signal.SIGKILL and not (output / "model").exists()

    again = [*command, "--ranks=2", f"--steps={len(losses)}", "--resume", "--json"]
    done = subprocess.run(again, capture_output=True, timeout=240, **options)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert logged(output) == losses and (result["resumed_from"], result["last_loss"]) == (len(losses) - 3, losses[-1])
    assert f"{len(losses)}/{len(losses)}  loss {losses[-1]:.4f}" in done.stderr and "Warning" not in done.stderr
    assert Path(result["export"], "model.safetensors").exists() and not list(output.rglob(".unfinished*"))


def test_the_example_trains_under_torchrun_and_goes_on_with_one_rank(device, tmp_path, capsys, monkeypatch):
    ranks, hidden_gpus = (1, {}) if device.type == "cuda" else (2, {"CUDA_VISIBLE_DEVICES": ""})
    example, text = (
        Path(__file__).parents[2] / "examples/train.py",
        Path(__file__).parents[1] / "support" / "passage.txt",
    )
    model, output = save_checkpoint(tmp_path / "model", num_hidden_layers=1), tmp_path / "run"
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    options = f"--nproc-per-node={ranks}", "--standalone", "--local-addr=127.0.0.1"
    command = sys.executable, "-m", "torch.distributed.run", *options, example, model, text, output, "3"
    done = subprocess.run(command, env=os.environ | hidden_gpus, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr

    backend, store = "nccl" if device.type == "cuda" else "gloo", dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group(backend, store=store, rank=0, world_size=1)
    try:
        for folder in (output, tmp_path / "whole"):
            runpy.run_path(str(example))["train"](model, text, folder, 5, device)
    finally:
        dist.destroy_process_group()
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout + capsys.readouterr().out)]
    assert losses[:5] == pytest.approx(losses[5:], rel=2e-3) and losses[4] < losses[0] - 0.1
    before, after = (load_file(Path(folder, "model.safetensors")) for folder in (model, output / "model"))
    assert after.keys() == before.keys() and not any(torch.equal(before[name], after[name]) for name in before)


def test_the_command_goes_on_from_its_checkpoint_when_a_rank_is_killed(device, tmp_path):
    pytest.importorskip("ray")
    model, data, output = save_checkpoint(tmp_path / "model"), write_data(tmp_path), tmp_path / "run"
    command = sys.executable, "-m", "moe_runtime", "train", "--model", model, "--data", data, "--output", output
    settings = "--batch-size=2", "--sequence-length=24", "--save-every=20", "--ranks=2", "--steps=39"
    hidden_gpus, tolerance = ({}, 2e-3) if device.type == "cuda" else ({"CUDA_VISIBLE_DEVICES": ""}, 0)
    options = {"env": os.environ | hidden_gpus, "text": True, "stderr": subprocess.PIPE}
    with subprocess.Popen([*command, *settings], **options) as run:
        assert any(line.startswith("23/39") for line in run.stderr)
        before = logged(output)
        next(p for p in psutil.Process(run.pid).children(True) if "RankActor" in "".join(p.cmdline())).kill()
        rest = run.stderr.read()
    assert run.returncode == 0 and re.search(r"rank \d has died .* going on after step 20\n", rest), rest
    assert len(logged(output)) == 39 and logged(output)[: len(before)] == pytest.approx(before, rel=tolerance, abs=0)
