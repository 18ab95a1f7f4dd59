"""Each transport through the one suite: on the CPU, and between ranks that share a GPU."""

import contextlib
import io
import re
import runpy
from dataclasses import replace
from importlib import util
from pathlib import Path

import pytest
import torch

from helpers import CUDA
from moe_dispatch import ExpertRows
from moe_runtime.testing import conform
from moe_runtime.testing.conformance import CHECKS
from moe_runtime.testing.subject import Subject
from ranks import run_ranks

SIZES = {"local": [1], "collective": [1, 2, 3], "peer": [1, 2, 4], "hierarchical": ["aabb", "aabbcc", "abbb"]}


@pytest.mark.parametrize("dispatcher, size", [(name, size) for name, sizes in SIZES.items() for size in sizes])
def test_a_transport_conforms(device, dispatcher, size):
    run_ranks(conform, size, device, dispatcher)


@pytest.mark.slow
@pytest.mark.parametrize("nodes", ["abab", "a", "ab", "aa"])
def test_hierarchical_conforms_on_other_nodes(device, nodes):
    run_ranks(conform, nodes, device, "hierarchical")


def example():
    return runpy.run_path(str(Path(__file__).parents[2] / "examples/own_dispatcher.py"))["AllGatherDispatcher"]


def _own(group, device):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        conform(group, device, example())
    if group.rank() == 0:
        skipped = {"one_ranks_bits", "replays"} | ({"other_streams"} if device.type == "cpu" else set())
        assert set(re.findall(r"(\w+) skipped: ", printed.getvalue())) == skipped
        assert printed.getvalue().count(" passed in ") == len(CHECKS) - len(skipped)


def test_a_users_own_dispatcher_conforms_and_is_told_which_checks_were_skipped(device):
    run_ranks(_own, 2, device)


@pytest.mark.gpu
@pytest.mark.skipif(util.find_spec("deep_ep") is None, reason="needs deep_ep")
@pytest.mark.parametrize("size", [2, 4])
def test_the_real_deepep_conforms_in_normal_mode(size):
    run_ranks(conform, size, CUDA, "deepep")


def _wrong_arrivals(group, device):
    for change, message in [
        (lambda a: a.tokens, "finish_dispatch gave tuple; it must give Arrived or ExpertRows"),
        (lambda a: replace(a, ids=a.ids[1:]), "Arrived.ids has shape"),
        (lambda a: replace(a, weights=a.weights.half()), "Arrived.weights has dtype"),
        (lambda a: replace(a, rows=1), "Arrived.rows is 1"),
        (lambda a: replace(a, places=a.ids[:, 0]), "Arrived.places has the stride 3"),
        (lambda a: ExpertRows(rows=a.tokens, counts=a.ids[0], row_weights=None), "ExpertRows.counts has shape"),
    ]:
        kind = type("Wrong", (example(),), {"finish_dispatch": lambda _, handle, f=change: f(handle.arrived)})
        s = Subject(group, device, kind)
        with pytest.raises((TypeError, ValueError), match=message):
            s.layer(s.weights())(*s.tokens((9,)))


def test_what_a_users_dispatcher_hands_over_is_checked():
    run_ranks(_wrong_arrivals, 1, torch.device("cpu"))
