"""Accuracy on the trained Granite model. Run with -s to see the figures."""

import pytest
import torch
from torch.nn.functional import cross_entropy

import granite
from helpers import error, layer_oracle, numbers
from moe_kernels import quantize_weights
from moe_runtime import Experts, parallelize

pytestmark = pytest.mark.real_model


def test_a_layer_on_recorded_input(device):
    recorded = {name: tensor.to(device) for name, tensor in granite.recorded_layer().items()}
    batch, weights = [recorded[n] for n in ("x", "ids", "weights")], [recorded[n] for n in ("gate_up", "down")]
    got = Experts.from_weights(*weights)(*batch)
    same = error(got, layer_oracle(*batch, *(numbers(quantize_weights(w), 128) for w in weights)))
    original = error(got, layer_oracle(*batch, *weights))
    print(f"{device}: relative L2 {same:.4f} against FP32 on the FP8 weights, {original:.4f} on the BF16 weights")
    assert same <= 0.055 and original <= 0.055


@torch.no_grad()
def test_perplexity_and_agreement():
    (want, _), (model, tokens) = granite.unmodified(), granite.load()
    assert tokens.numel() >= 512
    parallelize(model)
    with granite.QuickBf16():
        got = model(tokens).logits[0].float()
    ours, theirs = (float(cross_entropy(logits[:-1], tokens[0, 1:]).exp()) for logits in (got, want))
    agreement = float((got.argmax(1) == want.argmax(1)).float().mean())
    print(f"{tokens.numel()} tokens: perplexity {ours:.3f} against {theirs:.3f}, top-1 agreement {agreement:.1%}")
    assert abs(ours / theirs - 1) <= 0.03 and agreement >= 0.9
