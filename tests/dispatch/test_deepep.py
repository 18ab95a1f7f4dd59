"""The DeepEP adapters without DeepEP's kernels. `DEEP_EP_SOURCE` is a folder with the real package's Python files."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import deep_ep_stand_in
from accuracy import assert_accurate, assert_gradients_accurate, quantized_gradients, quantized_layer
from expert_kinds import random_experts
from gradients import gradients
from helpers import tokens
from moe_dispatch.choice import DEEPEP
from moe_dispatch.deepep import normal as deepep
from moe_dispatch.deepep import requirements
from moe_runtime import Experts, PeerError
from moe_runtime.bench import dispatch as bench
from moe_runtime.testing import conform
from moe_scheduling.config import LayerConfig
from ranks import run_ranks

CPU, SOURCE = torch.device("cpu"), os.environ.get("DEEP_EP_SOURCE")
MODES = ["deepep", "deepep-low-latency", "deepep-elastic"]
needs_source = pytest.mark.skipif(not SOURCE, reason="needs DEEP_EP_SOURCE")


def stand_in():
    sys.modules["deep_ep"], deepep.require_gpu = deep_ep_stand_in.module(SOURCE), lambda device: None
    requirements.RDMA_DEVICES = Path(SOURCE)  # any folder with something in it
    return sys.modules["deep_ep"]


def _over_the_stand_in(group, device, dispatcher):
    stand_in()
    conform(group, device, dispatcher)


@needs_source
@pytest.mark.parametrize("dispatcher", MODES)
def test_each_mode_conforms_over_a_stand_in_with_the_real_signatures(dispatcher):
    run_ranks(_over_the_stand_in, 2, CPU, dispatcher)


def _other_kinds(group, device):
    stand_in()
    options = {"activation": "relu2", "top_k": 2, "max_tokens": 32, "max_decode_tokens": 32}
    *weights, biases = random_experts((4,), 2048, 128, device, "relu2", weight_format="mxfp4")
    x, ids, routed = (tensor.chunk(2)[group.rank()] for tensor in tokens(40, 2048, 4, 2))
    for dispatcher in MODES:
        layer = Experts.from_weights(*weights, group, biases=biases, dispatcher=dispatcher, **options)
        assert_accurate(layer(x, ids, routed), quantized_layer(x, ids, routed, *weights, "relu2", biases))

    *weights, biases = random_experts((4,), 256, 128, device, "relu2")
    whole = *tokens(64, 256, 4, 2), torch.randn(64, 256).bfloat16()
    layer = Experts.from_weights(*weights, group, biases=biases, dispatcher="deepep", trainable=True, **options)
    got = gradients(layer, *(tensor.chunk(2)[group.rank()] for tensor in whole))
    assert_gradients_accurate(
        got, [t.chunk(2)[group.rank()] for t in quantized_gradients(*weights, *whole, "relu2", biases)]
    )


@needs_source
def test_biases_and_4_bit_weights_work_where_deepep_sorts_and_weights_the_rows():
    run_ranks(_other_kinds, 2, CPU)


def _out_of_step(group, device):
    stand_in()
    weights = torch.ones(4, 256, 256), torch.ones(4, 256, 128)
    layers = [Experts.from_weights(*weights, group, dispatcher="deepep") for _ in range(2)]
    with pytest.raises(PeerError, match="rank 0 calls layer 0, and rank 1 calls layer 1"):
        layers[group.rank()].warmup()


@needs_source
def test_ranks_that_call_different_layers_are_told():
    run_ranks(_out_of_step, 2, CPU)


def _timed_over_the_stand_in(group, device):
    stand_in()
    bench.shapes = lambda *_: [bench.Shape("tiny", 8, 2048, 128, 8, masked) for masked in (False, True)]
    bench._SECONDS, bench._STEPS_A_GRAPH = 0, 1
    results = bench.measure(group, device, MODES, "")
    assert not results["skipped"] and len(results["cases"]) == 2 * len(MODES)
    assert all(0 < case["error"] < 0.04 for case in results["cases"])


@needs_source
def test_bench_dispatch_checks_and_times_each_mode():
    """The later modes sort the rows themselves, which no transport does that runs without DeepEP."""
    run_ranks(_timed_over_the_stand_in, 2, CPU)


@needs_source
def test_the_real_classes_have_the_other_members_that_the_adapters_use():
    real = deep_ep_stand_in.real_classes(SOURCE)
    assert "current_stream_wait" in real["EventOverlap"]
    assert "num_unaligned_recv_tokens_per_expert" in [
        argument.arg for argument in real["EPHandle"]["__init__"].args.args
    ]


def _refusals(group, device):
    usual = {"num_experts": 4, "hidden": 256, "intermediate": 128, "group": group, "dispatcher": "deepep"}
    for options, message in [
        ({"hidden": 384}, "hidden is 384; with dispatcher='deepep' it must be a multiple of 256"),
        ({"top_k": 32, "shared_intermediate": 1}, "top_k, with a shared expert's pieces, is 33; .* at most 32"),
        ({"num_experts": 258}, "experts on a rank is 129"),
        ({"dispatcher": "deepep-low-latency"}, "hidden is 256; .* one of"),
        ({"dispatcher": "deepep-low-latency", "hidden": 2048, "top_k": 12}, "at most 11"),
        ({"dispatcher": "deepep-elastic", "num_experts": 514}, "experts on a rank is 257; .* at most 256"),
    ]:
        with pytest.raises(ValueError, match=message):
            Experts(**{**usual, **options}, device="meta")
    sys.modules["deep_ep"] = None if group.rank() else deep_ep_stand_in
    with pytest.raises(ImportError, match=r"on rank 1, .*pip install 'moe-runtime\[deepep\]'"):
        Experts(**usual)
    sys.modules["deep_ep"] = deep_ep_stand_in
    with pytest.raises(ValueError, match="the experts are on cpu; DeepEP needs them on a GPU"):
        Experts(**usual).warmup()


def test_what_deepep_cannot_take_and_its_absence_are_named():
    run_ranks(_refusals, 2, CPU)


def _releases_and_machines(group, device):
    weights, module = (torch.randn(4, 256, 2048) / 45, torch.randn(4, 2048, 128) / 11), stand_in()
    batch = [tensor.chunk(2)[group.rank()] for tensor in tokens(16, 2048, 4, 2)]

    def build(dispatcher, **options):
        return Experts.from_weights(*weights, group, dispatcher=dispatcher, top_k=2, **options)

    def refused(dispatcher, message, kind=ImportError, **options):
        with pytest.raises(kind, match=message):
            build(dispatcher, **options)

    sys.modules["deep_ep"] = SimpleNamespace(__version__="2.5.0", EPBuffer=module.ElasticBuffer)
    assert_accurate(build("deepep-elastic")(*batch), quantized_layer(*batch, *weights))
    for dispatcher in MODES[:2]:
        refused(dispatcher, "DeepEP 2.5.0 has no Buffer, .* use 'deepep-elastic'")
    sys.modules["deep_ep"] = SimpleNamespace(__version__="1.2.1", Buffer=module.Buffer)
    refused("deepep-elastic", "DeepEP 1.2.1 has no EPBuffer or ElasticBuffer")
    sys.modules["deep_ep"] = module

    with pytest.MonkeyPatch.context() as patch:  # what only rank 1 lacks is raised on both
        patch.setenv("NVSHMEM_QP_DEPTH", "1024" if group.rank() else "4096")
        build(MODES[1], max_decode_tokens=508)
        refused(MODES[1], "is 509; .* at most 508 while NVSHMEM_QP_DEPTH is 1024", ValueError, max_decode_tokens=509)
        patch.setattr(requirements, "RDMA_DEVICES", Path("/missing" if group.rank() else SOURCE))
        refused(MODES[1], "on rank 1, there is no RDMA card")
        refused(MODES[2], "on rank 1, there is no RDMA card; .* GIN")
        patch.setenv("EP_DISABLE_GIN", "1")
        build(MODES[0]), build(MODES[2])
        patch.setattr(requirements, "_nccl_version", lambda: (2, 30 - group.rank(), 7))
        refused(MODES[2], "on rank 1, torch has NCCL 2.29.7; 'deepep-elastic' needs 2.30.4")
        patch.setattr(requirements, "deep_ep", _asserts)
        patch.setattr(requirements, "_has_toolkit", lambda: False)
        refused(MODES[0], "needs a CUDA toolkit")


def _asserts():
    raise AssertionError


@needs_source
def test_each_release_is_taken_or_named_and_so_is_what_a_machine_lacks():
    run_ranks(_releases_and_machines, 2, CPU)


def _two_nodes(group, device):
    with pytest.raises(ValueError, match=r"nodes is \[0, 1\]; .* one node for each 8 consecutive ranks"):
        Experts(4, 256, 128, group, dispatcher="deepep", device="meta")


def test_nodes_that_deepep_would_mistake_are_refused():
    run_ranks(_two_nodes, "ab", CPU)


@needs_source
@pytest.mark.parametrize(
    "experts, hidden, decode, ranks, refusal",
    [
        (256, 7168, 144, 16, None),
        (256, 7168, 145, 16, "at most 144 for these experts"),
        (256, 7168, 256, 8, None),
        (384, 7168, 128, 16, "at most 96 for these experts"),
        (16, 8192, 128, 16, "under 8192 between nodes"),
        (16, 8192, 128, 8, None),
        (1040, 2048, 16, 16, "at most 64 between nodes"),
    ],
)
def test_the_limits_between_nodes(experts, hidden, decode, ranks, refusal):
    kind, config = DEEPEP["deepep-low-latency"], LayerConfig(experts, hidden, 128, 8, 8192, decode, False)
    limits = kind.limits(config, ranks, experts // ranks, False)
    limits += kind.buffer_limits(deep_ep_stand_in.module(SOURCE), config, ranks, experts // ranks)
    broken = [allowed for _, _, fits, allowed in limits if not fits]
    assert [refusal in allowed for allowed in broken] == [True] * bool(refusal)


def test_repeated_ids_merge_into_the_first():
    addresses, weights = deepep.merge_repeats(torch.tensor([[3, -1, 3, 0, 3]]), torch.tensor([[1.0, 0, 2, 4, 8]]))
    assert addresses.tolist() == [[3, -1, -1, 0, -1]] and weights[addresses >= 0].tolist() == [11, 4]
