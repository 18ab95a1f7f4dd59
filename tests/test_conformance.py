"""Each transport through the one suite: on the CPU, and between ranks that share a GPU."""

import runpy
from importlib import util
from pathlib import Path

import pytest

from conformance import conform
from helpers import CUDA
from ranks import run_ranks

SIZES = {"local": [1], "collective": [1, 2, 3], "peer": [1, 2, 4]}


@pytest.mark.parametrize("dispatcher, size", [(name, size) for name, sizes in SIZES.items() for size in sizes])
def test_a_transport_conforms(device, dispatcher, size):
    run_ranks(conform, size, device, dispatcher)


def _own(group, device):
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/own_dispatcher.py"))
    conform(group, device, example["AllGatherDispatcher"])


def test_a_users_own_dispatcher_conforms(device):
    run_ranks(_own, 2, device)


@pytest.mark.gpu
@pytest.mark.skipif(util.find_spec("deep_ep") is None, reason="needs deep_ep")
@pytest.mark.parametrize("size", [2, 4])
def test_the_real_deepep_conforms_in_normal_mode(size):
    run_ranks(conform, size, CUDA, "deepep")
