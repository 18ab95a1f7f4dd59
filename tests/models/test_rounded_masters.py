"""Master weights that start as FP8 values."""

import os
import subprocess
import sys
import warnings

import pytest
import torch

from moe_kernels import dequantize_weights, quantize_weights
from moe_runtime import load_model, parallelize
from moe_runtime.models.parallelize import experts_modules
from moe_runtime.testing import save_tiny_model
from tiny_models import tiny_model
from training_runs import write_data

WARNING = "master weights start as FP8 values"


def model_with(rounded, dtype):
    model = tiny_model("qwen3_moe")
    for module in experts_modules(model) if rounded else ():
        for weight in module.gate_up_proj, module.down_proj:
            weight.data = dequantize_weights(quantize_weights(weight.data))
    return model.to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("loads", [False, True])
@pytest.mark.parametrize("rounded, trainable", [(True, True), (True, False), (False, True)])
def test_only_rounded_weights_that_train_get_one_warning(rounded, trainable, loads, dtype, tmp_path):
    (model := model_with(rounded, dtype)).save_pretrained(tmp_path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        load_model(tmp_path, device="cpu", trainable=trainable) if loads else parallelize(model, trainable=trainable)
    assert [each.filename for each in caught if WARNING in str(each.message)] == [__file__] * (rounded and trainable)


def test_the_train_command_shows_its_ranks_warning_once(device, tmp_path):
    pytest.importorskip("ray")
    model_with(True, torch.float32).save_pretrained(model := save_tiny_model(tmp_path / "model"))
    options = f"--model={model}", f"--data={write_data(tmp_path)}", f"--output={tmp_path / 'run'}"
    command = sys.executable, "-m", "moe_runtime", "train", *options, "--ranks=2", "--steps=1", "--sequence-length=24"
    environment = os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if device.type == "cpu" else {})
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and done.stderr.count(WARNING) == 1, done.stderr
