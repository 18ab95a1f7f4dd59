"""What goes wrong on one rank becomes an exception on all of them."""

import os
import signal
import threading
import time
import weakref

import pytest
import torch

from helpers import CUDA, capture, float_weights, tokens
from moe_dispatch.watchdog import Watchdog
from moe_runtime import Experts, PeerError, version
from ranks import run_ranks

E, H, WIDTH, K = 4, 128, 128, 2


def make_layer(group, device, **options):
    return Experts.from_weights(*float_weights(E, H, WIDTH, device), group, top_k=K, max_decode_tokens=8, **options)


def _mismatches(group, device):
    usual = {"num_experts": E, "hidden": H, "intermediate": WIDTH, "device": device}
    for field, value in [
        ("max_tokens", 77),
        ("hidden", 256),
        ("num_experts", 6),
        ("layout", "masked"),
        ("batch_invariant", True),
        ("dispatcher", "peer"),
        ("max_rows", 9),
        ("placement", [[0, 2], [1, 3]]),
    ]:
        with pytest.raises(ValueError, match=f"^{field} .*on rank 0 and .* on rank 1"):
            Experts(group=group, **({**usual, field: value} if group.rank() else usual))
    with pytest.raises(ValueError, match="dispatcher is 'local' but the group has 2 ranks"):
        Experts(group=group, dispatcher="local", **usual)
    version.__version__ += "+other" * group.rank()
    with pytest.raises(ValueError, match=r"^version is"):
        Experts(group=group, **usual)


def test_different_settings_raise_on_every_rank(device):
    run_ranks(_mismatches, 2, device)


def _lost_peer(group, device, number, mode):
    announced = number == signal.SIGKILL and mode != "graph"  # such a death does not have to wait for the limit
    layer = make_layer(
        group, device, dispatcher="collective", timeout=60 if announced else 8 if device.type == "cuda" else 3
    )
    batch = tokens(8, H, E, K, device)
    layout = "contiguous" if mode == "contiguous" else "masked"
    layer(*batch, layout=layout)
    step = capture(lambda: layer(*batch, layout=layout))[0].replay if mode == "graph" else lambda: layer(*batch, layout)
    step()
    layer.check()
    time.sleep(0.5)
    if group.rank() == 1:
        os.kill(os.getpid(), number)
    time.sleep(0.5)
    start = time.monotonic()
    with pytest.raises(PeerError, match="a peer of rank 0"):
        step()
        layer.check()
    assert time.monotonic() - start < 15
    with pytest.raises(PeerError):
        layer(*batch)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
@pytest.mark.parametrize("layout", ["contiguous", "masked"])
def test_a_lost_peer_is_an_exception(device, number, layout):
    run_ranks(_lost_peer, 2, device, number, layout, survivors=1)


@pytest.mark.gpu
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_a_lost_peer_is_an_exception_under_graph_replay(number):
    run_ranks(_lost_peer, 2, CUDA, number, "graph", survivors=1)


def test_the_watchdog_barks_only_at_an_exchange_that_lasts():
    stuck = threading.Event()
    watchdog = Watchdog(torch.device("cpu"), 0.5, weakref.WeakMethod(stuck.set), lambda: False)
    for _ in range(20):
        with watchdog.watching():
            time.sleep(0.04)
    assert not stuck.wait(0.7)
    with watchdog.watching():
        assert stuck.wait(5)
