"""Gradients over real process groups."""

import pytest
import torch

from accuracy import (
    assert_gradients_accurate,
    quantized_gradients,
)
from gradients import all_same, backend, gradients, leaves
from helpers import float_weights, tokens
from moe_runtime import Experts, PeerError
from ranks import run_ranks

E, H, WIDTH, K = 7, 256, 128, 3
OPTIONS = {"top_k": K, "max_tokens": 150}


def batches(group, device, counts, hidden=H, used=E - 1):
    """All ranks' tokens together with their output's gradient, and which are this rank's."""
    counts = counts[: group.size()]
    x, ids, weights = tokens(sum(counts), hidden, used, K, device)
    first = sum(counts[: group.rank()])
    return (x, ids, weights, torch.randn(x.shape).to(x)), slice(first, first + counts[group.rank()])


def _on_two_ranks(group, device, dispatcher):
    options = {**OPTIONS, "dispatcher": dispatcher}
    masters, (whole, mine) = float_weights(E, H, WIDTH, device), batches(group, device, (150, 120))
    layer, batch = Experts.from_weights(*masters, group, trainable=True, **options), [t[mine] for t in whole]
    want, oracle = gradients(layer, *batch), quantized_gradients(*masters, *whole)
    assert_gradients_accurate(want, [t[mine] for t in oracle[:3]] + [t[layer.local_experts] for t in oracle[3:]])

    # What is saved follows the rows that arrived.
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        out = layer(batch[0], torch.zeros_like(batch[1]), batch[2])
    nbytes = sum(t.nbytes for t in saved if not isinstance(t, torch.nn.Parameter))
    assert nbytes < (120 * 64 if group.rank() else 1.15 * 270 * (H + K * 2 * WIDTH))

    # Only one rank wants its tokens' gradient, and only the other trains its experts.
    x = batch[0].detach().requires_grad_(group.rank() == 0)
    out = layer.requires_grad_(group.rank() == 1)(x, *batch[1:3])
    got = torch.autograd.grad(out, list(layer.parameters()) if group.rank() else [x], batch[3])
    assert all_same(got, want[3:] if group.rank() else want[1:2])
    layer.requires_grad_(True)

    # An FP8 layer gives the same, from its inputs alone.
    assert all_same(gradients(Experts.from_weights(*masters, group, **options), *batch)[1:], want[1:3])

    compiled = torch.compile(layer, fullgraph=True, backend=backend(device))
    assert all_same(gradients(layer, *batch, call=compiled), want)

    if device.type == "cuda":
        out = layer(*batch[:3])
        torch.cuda.set_sync_debug_mode("error")
        got = torch.autograd.grad(out, list(layer.parameters()), batch[3])
        torch.cuda.set_sync_debug_mode("default")
        assert all_same(got, want[3:])

    # One rank's bad input raises on both, and the next call is right.
    with pytest.raises(PeerError if group.rank() else ValueError):
        layer(*leaves(batch[0][:, : H if group.rank() else 8]), *batch[1:3])
    assert all_same(gradients(layer, *batch), want)


@pytest.mark.parametrize("dispatcher", ["collective", "peer"])
def test_memory_partial_gradients_compilation_and_refusals_on_two_ranks(device, dispatcher):
    run_ranks(_on_two_ranks, 2, device, dispatcher)
