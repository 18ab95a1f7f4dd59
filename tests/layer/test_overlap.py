"""Calls in three parts. The conformance suite checks their results on every transport."""

import time

import pytest
import torch

from gradients import problem
from helpers import CUDA, same_bits
from moe_runtime.testing.subject import Subject
from ranks import run_ranks


def _work_goes_on(group, device, dispatcher):
    s = Subject(group, device, dispatcher)
    layer, batch = s.layer(s.weights(), layout="masked"), s.tokens((16,))
    want = layer.start(*batch).finish()

    def seconds(step):
        """Until work that follows the step has ended."""
        began = time.monotonic()
        result = step()
        assert float(torch.ones(8, device=device).sum()) == 8
        return result, time.monotonic() - began

    seconds(layer.check)  # loading its kernels later would wait for those that run
    layer(*batch)
    layer.check()
    time.sleep(1.5 * s.rank)
    call, starting = seconds(lambda: layer.start(*batch))
    time.sleep(1.7)
    _, computing = seconds(call.compute)
    out, finishing = seconds(call.finish)
    assert same_bits(out, want) and call.finish() is out
    assert max(starting, computing) < 0.7 and (s.rank or finishing > 0.7), (starting, computing, finishing)


@pytest.mark.parametrize("dispatcher", ["collective", "peer"])
def test_a_rank_goes_on_while_its_peer_is_late(device, dispatcher):
    run_ranks(_work_goes_on, 2, device, dispatcher)


def test_errors_come_from_finish(device):
    layer, (x, ids, weights, _) = problem(device)
    call = layer.start(x[:, :3], ids, weights)
    call.compute()
    for _ in range(2):
        with pytest.raises(ValueError, match="x has shape"):
            call.finish()
    layer.register_forward_pre_hook(lambda *_: None)
    with pytest.raises(RuntimeError, match="which start"):
        layer.start(x, ids, weights)


def test_gradients_follow_the_mode_at_the_start(device):
    layer, batch = problem(device)
    call = layer.start(*batch[:3])
    with torch.no_grad():
        untracked = layer.start(*batch[:3])
        assert call.finish().requires_grad
    assert not untracked.finish().requires_grad


def _another_stream(group, device):
    s = Subject(group, device, "peer")
    layer, batch = s.layer(s.weights()), s.tokens((16,))
    call = layer.start(*batch)
    with torch.cuda.stream(torch.cuda.Stream()), pytest.raises(RuntimeError, match="the call began on"):
        call.finish()
    assert same_bits(call.finish(), layer(*batch))


@pytest.mark.gpu
def test_a_call_stays_on_its_stream():
    run_ranks(_another_stream, 1, CUDA)
