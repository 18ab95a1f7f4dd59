"""The trained Granite model with its experts rounded to 4 bits. Run with -s to see the figures."""

import contextlib
import re
from pydoc_data.topics import topics

import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoTokenizer

import granite
from moe_runtime import load_model
from moe_runtime.models.parallelize import layers_of
from quantizers import FORMATS, write

pytestmark = [pytest.mark.real_model, pytest.mark.slow, pytest.mark.timeout(1800)]


def round_experts(model, function):
    """In place. Gives the checkpoint's tensors, with a matrix for each expert as quantising tools write them."""
    tensors = {}
    for name, weight in model.named_parameters():
        if not (match := re.fullmatch(r"(.*\.experts)\.(\w+)_proj", name)):
            tensors[name] = weight
            continue
        parts = match[2].split("_")
        for expert, matrix in enumerate(weight):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                stored, values = function(rows)
                tensors |= {f"{match[1]}.{expert}.{part}_proj.{end}": tensor for end, tensor in stored.items()}
                rows.copy_(values)
    return tensors


def long_text():
    """Python's reference manual, in 32 rows. On one short passage, rounding alone can move a perplexity by 1%."""
    tokens = AutoTokenizer.from_pretrained(granite.NAME)("".join(topics.values())[:200_000], return_tensors="pt")
    return tokens.input_ids[0, : 32 * 1024].view(32, -1)


def predictions(model, rows):
    """The perplexity, and the likeliest token at each place."""
    losses, likeliest = [], []
    for row in rows.to(model.device):
        with granite.QuickBf16() if model.device.type == "cpu" else contextlib.nullcontext():
            logits = model(row[None]).logits[0].float()
        losses.append(cross_entropy(logits[:-1], row[1:]))
        likeliest.append(logits.argmax(1))
    return float(torch.stack(losses).mean().exp()), torch.cat(likeliest)


@pytest.mark.parametrize(
    "name, kept", [("compressed_mxfp4", "mxfp4"), ("compressed_int4", "int4_g32"), ("awq", "int4_g128_zeros")]
)
@torch.no_grad()
def test_perplexity_is_that_of_transformers_on_the_same_rounded_weights(name, kept, device, tmp_path):
    (model, tokens), (function, config) = granite.load(), FORMATS[name]
    tokens = tokens if device.type == "cpu" else long_text()
    model.config.save_pretrained(tmp_path)
    write(tmp_path, round_experts(model.to(device), function), config)
    theirs, want = predictions(model, tokens)
    model = load_model(tmp_path, device=device)
    (tmp_path / "model.safetensors").unlink()  # pytest keeps its last runs' folders
    assert {layer.weight_format for layer in layers_of(model)} == {kept}
    ours, got = predictions(model, tokens)
    agreement = float((got == want).float().mean())
    print(
        f"{kept} on {device}, {tokens.numel()} tokens: perplexity {ours:.3f} against {theirs:.3f} "
        f"({ours / theirs - 1:+.2%}), top-1 agreement {agreement:.1%}"
    )
    assert abs(ours / theirs - 1) <= 0.01 and agreement >= 0.9
