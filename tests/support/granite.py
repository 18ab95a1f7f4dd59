"""The real model, and one layer's real input.

`python tests/support/granite.py FILE` records that layer for a machine without the model; tests read the file that
MOE_RUNTIME_RECORDED_LAYER names.
"""

import functools
import os
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"


class QuickBf16(TorchDispatchMode):
    """BF16 products are summed in FP32 and rounded once. Without AVX-512, torch's own loop for that takes minutes."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in (torch.ops.aten.mm.default, torch.ops.aten._grouped_mm.default) and args[0].dtype == torch.bfloat16:
            return op(args[0].float(), args[1].float(), *args[2:], **kwargs or {}).bfloat16()
        return op(*args, **kwargs or {})


def load():
    """The model, and a passage as its tokens."""
    text = Path(__file__).with_name("passage.txt").read_text()
    tokens = AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids
    return AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16), tokens


@functools.cache
@torch.no_grad()
def unmodified():
    """The passage's logits, and half of the middle layer's experts with their activations and routing."""
    (model, tokens), calls = load(), []
    experts = model.model.layers[12].block_sparse_moe.experts
    with experts.register_forward_pre_hook(lambda _, args: calls.append(args)), QuickBf16():
        logits = model(tokens).logits[0].float()
    x, ids, weights = calls[0]
    held = {"gate_up": experts.gate_up_proj[:16].clone(), "down": experts.down_proj[:16].clone()}
    return logits, {"x": x, "ids": ids.masked_fill(ids >= 16, -1), "weights": weights, **held}


def recorded_layer():
    path = os.environ.get("MOE_RUNTIME_RECORDED_LAYER")
    return load_file(path) if path else unmodified()[1]


if __name__ == "__main__":
    save_file(recorded_layer(), sys.argv[1])
