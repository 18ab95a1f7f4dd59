"""benchmarks/convergence.py, at a size that a CPU trains in seconds."""

import json
import lzma
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "benchmarks/convergence.py"


def test_both_precisions_learn_alike_and_are_plotted(tmp_path):
    text = tmp_path / "text.xz"
    text.write_bytes(lzma.compress((ROOT / "tests/support/passage.txt").read_bytes() * 2))
    command = sys.executable, SCRIPT, text, "--tiny", "--output", tmp_path
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    bf16, fp8 = (json.loads((tmp_path / f"{precision}-0.json").read_text()) for precision in ("bf16", "fp8"))
    assert bf16["first_weights_l1"] == fp8["first_weights_l1"]
    assert fp8["final_loss"] < 0.7 * fp8["training_losses"][0]
    # Four steps differ by under 0.1%, and by 1% if the experts do not learn. Then routing tips, and a run this small
    # drifts by up to 1.2% with the seed and the processor.
    assert fp8["training_losses"][:4] == pytest.approx(bf16["training_losses"][:4], rel=0.0025)
    assert 0 < abs(fp8["final_loss"] / bf16["final_loss"] - 1) < 0.03
    assert f"FP8 {fp8['final_loss']:.4f}" in done.stdout
    assert (tmp_path / "convergence.png").read_bytes().startswith(b"\x89PNG")


def test_no_held_out_byte_is_trained_on():
    script = runpy.run_path(str(SCRIPT))
    sizes = script["TINY"]
    text = b"".join(bytes([passage]) * sizes.batch * (sizes.length + 1) for passage in range(30))
    training, held_out = (set(part.unique().tolist()) for part in script["split"](text, sizes, torch.device("cpu")))
    assert held_out == {9, 19, 29} and training == set(range(30)) - held_out
