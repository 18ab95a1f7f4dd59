"""The host memory that `train` takes while it loads and exports, beside a rank's share of the experts."""

import ctypes
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

from moe_runtime.loading.checkpoint import Checkpoint
from moe_runtime.loading.hollow import read_model
from moe_runtime.training import trainer
from moe_runtime.training.export import export
from moe_runtime.training.manifest import write_manifest
from moe_runtime.training.settings import Settings
from ranks import run_ranks
from tiny_models import save_checkpoint
from training_runs import whole_model

LAYERS, EXPERTS, WIDTH, RANKS = 12, 16, 512, 4
SHARE = LAYERS * EXPERTS // RANKS * 3 * WIDTH * 128 * 4  # bytes of FP32 master weights


def private_bytes():
    """Without the pages of mapped files, which the system takes back when it needs them."""
    fields = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields["RssAnon"].split()[0]) * 1024


def peak_of(work):
    """In shares, over what the process had before."""
    ctypes.CDLL(None).malloc_trim(0)
    samples, done = [private_bytes()], threading.Event()

    def watch():
        while not done.is_set():
            samples.append(private_bytes())
            time.sleep(0.001)

    (watcher := threading.Thread(target=watch)).start()
    try:
        work()
    finally:
        done.set()
        watcher.join()
    return (max(samples) - samples[0]) / SHARE


def _peaks(group, device, source, small, folder):
    ctypes.CDLL(None).mallopt(-3, 1 << 17)  # M_MMAP_THRESHOLD, so that freed tensors go back to the system
    settings, found, shard = Settings(), {}, trainer.Trainer._shard
    trainer.Trainer(read_model(small), settings, group, device)  # imports, and whatever else is done once

    def measured(self):
        found["loading"] = peak_of(lambda: found.update(trained=shard(self)))
        return found.pop("trained")

    trainer.Trainer._shard, places = measured, [None] * RANKS
    found["reading"] = peak_of(lambda: found.update(model=read_model(source)))
    dist.all_gather_object(places, trainer.Trainer(found.pop("model"), settings, group, device).save(folder))
    assert 1 <= found["reading"] + found["loading"] <= 1.3, found
    if group.rank() == 0:
        write_manifest(folder, "run", 1, {name: place for each in places for name, place in each.items()})
        checkpoint = Checkpoint(source)
        found["exporting"] = peak_of(lambda: export(checkpoint, settings, folder, folder / "model", None))
        found["all experts"] = peak_of(lambda: whole_model(source))
        assert found["exporting"] <= 1.3 < found["all experts"], found
        print(found)


def test_four_ranks_hold_little_more_than_their_share(tmp_path):
    sizes = {"num_hidden_layers": LAYERS, "num_experts": EXPERTS, "moe_intermediate_size": WIDTH, "head_dim": 8}
    source, small = save_checkpoint(tmp_path / "source", **sizes), save_checkpoint(tmp_path / "small")
    (folder := tmp_path / "checkpoint").mkdir()
    run_ranks(_peaks, RANKS, torch.device("cpu"), source, small, folder)
