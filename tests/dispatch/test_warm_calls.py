"""Warm calls over the transports whose calls are more than launches.

On the CPU the group passes for NCCL, and each reference kernel is recorded as a step. So a replay computes real
numbers, and any work that it leaves out shows as a stale result.
"""

import gc
import weakref
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from fake_device import fake_device
from helpers import same_bits
from moe_dispatch import PeerError, communicator
from moe_kernels import backend, launch_cache, reference
from moe_runtime import Workspace
from moe_runtime.layer.runner import Runner
from moe_runtime.testing import conform
from moe_runtime.testing.calls import poison
from moe_runtime.testing.subject import E, K, Subject
from ranks import as_on_nccl, run_ranks

CPU = torch.device("cpu")
OURS = [("collective", 2), ("hierarchical", "abb")]


def recordable_reference():
    def recorded(function, *args, **options):
        launch_cache.host_step(partial(function, **options), *args)

    names = [name for name, member in vars(backend.Kernels).items() if callable(member) and name[0] != "_"]
    kernels = {name: partial(recorded, getattr(reference, name)) for name in names}
    kernels["gathers"], kernels["runs_by_slot"] = reference.gathers, reference.runs_by_slot
    kernels["sort_many_by_expert"] = lambda _, *args: kernels["sort_by_expert"](*args)  # or it would hold the arena
    kernels["permute_arrivals"] = lambda _, *args: recorded(reference.permute_arrivals, None, *args)
    recordable = SimpleNamespace(**kernels)
    backend._with_programs = lambda *_: recordable


class Warm:
    """Calls a layer on new tokens. A step cannot follow a tensor that moves, so on the CPU they stay in place."""

    def __init__(self, layer, batch, layout):
        self.layer, self.batch, self.layout = layer, batch, layout
        with torch.inference_mode():
            self.first = layer(*batch, layout)

    def __call__(self, batch):
        for target, source in zip(self.batch, batch, strict=True):
            target.copy_(source)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Runner, "admit", None)  # only a call that is not warm gets there
            out = self.layer(*self.batch, self.layout)
        return out if out.is_cuda else self.first


def _prepare(group, device, dispatcher):
    if device.type == "cpu":
        as_on_nccl()
        recordable_reference()
    return Subject(group, device, dispatcher)


def _changing_routing(group, device, dispatcher):
    s, cases = _prepare(group, device, dispatcher), [("masked", (16, 3, 9))]
    cases += [("contiguous", (100, 37, 1))] * (dispatcher == "hierarchical")
    for invariant in (False, True):
        weights = s.weights()
        layer, cold = (s.layer(weights, batch_invariant=invariant, max_rows=s.size * 100 * K) for _ in range(2))
        for layout, counts in cases:
            warm = Warm(layer, s.tokens(counts), layout)
            for experts in (E, 1, 2, E):
                batch = s.tokens(counts, experts=experts)
                poison(layer.workspace, device)
                assert same_bits(warm(batch), cold.start(*batch, layout).finish())
        layer.check()

    # A warm call hears of a refusal, and of ranks that are out of step.
    warms = [Warm(each, s.tokens((5,)), "masked") for each in (layer, cold)]
    long, batch = s.tokens((17,)), s.tokens((5,))
    with pytest.raises((PeerError, ValueError), match=r"rank 1 refused|x has 17 tokens"):
        layer(*long, "masked") if s.rank == 1 else warms[0](batch)
        layer.check()
    assert warms[s.rank == 1](batch).isnan().all()
    with pytest.raises(PeerError, match="out of step"):
        layer.check()


@pytest.mark.parametrize("dispatcher, ranks", OURS)
def test_a_warm_call_has_a_cold_ones_bits_and_errors(device, dispatcher, ranks):
    run_ranks(_changing_routing, ranks, device, dispatcher)


def _with_a_step_left_out(group, device, dispatcher):
    communicator.host_step = lambda work, *args: work(*args)
    with pytest.raises(AssertionError):
        _changing_routing(group, device, dispatcher)


def test_that_test_sees_work_that_a_replay_leaves_out():
    run_ranks(_with_a_step_left_out, 1, CPU, "collective")


def _only_launches_and_all_to_alls(group, device, dispatcher, count):
    as_on_nccl()
    with fake_device():
        s = Subject(group, device, dispatcher)
        Warm(layer := s.layer(s.weights(), batch_invariant=True), s.tokens((4,)), "masked")
        (recording,) = launch_cache.recordings()
    assert [step.func.__name__ for _, step in recording.steps] == ["_on_the_stream"] * count and layer


@pytest.mark.parametrize("dispatcher, count", [("collective", 2), ("hierarchical", 4)])
def test_a_warm_call_has_no_torch_operation_but_its_all_to_alls(dispatcher, count):
    run_ranks(_only_launches_and_all_to_alls, 1, CPU, dispatcher, count)


def _memory(group, device, dispatcher):
    s = _prepare(group, device, dispatcher)
    for drop in ("the memory", "the layer"):
        layer = s.layer(s.weights(), workspace=(workspace := Workspace()))
        Warm(layer, s.tokens((4,)), "masked")(s.tokens((4,)))
        (recording,) = map(weakref.ref, launch_cache.recordings())
        if drop == "the memory":
            workspace.release()
        else:
            del layer
            gc.collect()
        assert recording() is None and not launch_cache.recordings(), drop


@pytest.mark.parametrize("dispatcher", ["collective", "hierarchical"])
def test_a_recording_ends_with_its_workspace_or_its_layer(dispatcher):
    run_ranks(_memory, 1, CPU, dispatcher)


def _conforms(group, device, dispatcher):
    as_on_nccl()
    conform(group, device, dispatcher)


@pytest.mark.parametrize("dispatcher, ranks", OURS)
def test_the_paths_that_only_nccl_takes_conform(dispatcher, ranks):
    run_ranks(_conforms, ranks, CPU, dispatcher)
