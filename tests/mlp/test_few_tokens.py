"""A call of few tokens sorts nothing, and has the bits of one that does."""

import random
from unittest import mock

import pytest
import torch

from fake_device import fake_device
from helpers import CUDA, capture, fp8_weights, poison, same_bits, strided, tokens
from internals import recorded_kernels
from kinds import each_kind, experts_of
from moe_kernels import launch_cache, native, quantize, reference
from moe_kernels.formats import WEIGHT_FORMATS, group_of
from moe_kernels.jit.launch import SHARED_BYTES
from moe_kernels.jit.programs import SLOT_KERNELS
from moe_kernels.slot_plans import SlotSizes, pays, plan_slots
from moe_runtime import Experts, Workspace, fused_experts, query_fused_experts


def on_both_paths(call, device=CUDA):
    """The results by slot, and with a sort."""
    results = []
    for by_slot in (True, False):
        launch_cache.clear()
        with mock.patch.object(native if device.type == "cuda" else reference, "runs_by_slot", return_value=by_slot):
            results.append(call())
        assert by_slot or SLOT_KERNELS not in recorded_kernels()
    return results


@pytest.mark.gpu
@each_kind
def test_random_shapes_have_the_bits_of_the_sorted_path(kind):
    kind, workspace = kind._replace(past_blocks=kind.past_blocks // 16 * 16), Workspace(1 << 24)
    for seed in range(12):
        torch.manual_seed(seed)
        draw = random.Random(seed)
        experts, hidden = draw.randint(1, 9), draw.randint(1, draw.choice([200, 1500, 5000]))
        hidden += -hidden % max(group_of(kind.format), draw.choice([16, 16, 128]))
        weights, options = experts_of(kind, experts, hidden, draw.randint(0, draw.choice([3, 20])), CUDA)
        count, top_k = draw.choice([(1, 1), (1, 8), (2, 32), (3, 11), (4, 8), (4, 16)])
        dtype = draw.choice([torch.bfloat16, torch.float16, torch.float32])
        x, ids, routed = tokens(count, hidden, 2 * experts if seed % 2 else experts, top_k, CUDA, dtype)
        if seed % 2:
            options["expert_map"] = (torch.randperm(2 * experts, device=CUDA) - experts).clamp(min=-1).int()
        if seed % 3 == 0:
            ids, routed, options["out"] = ids.int(), strided(routed.bfloat16()), strided(x)
        x = draw.choice([x, x, strided(x), quantize(x)])

        def call(x=x, weights=weights, ids=ids, routed=routed, options=options):
            poison(workspace, CUDA)
            options.get("out", routed.clone()).fill_(torch.nan)
            return fused_experts(x, *weights, ids, routed, workspace=workspace, **options).clone()

        assert same_bits(*on_both_paths(call)), f"seed {seed}"


@pytest.mark.parametrize("held", [None, [3, 1]])
def test_a_layer_adds_its_shared_expert_and_counts_its_load(device, held):
    weights, (x, ids, routed) = fp8_weights(7, 256, 128, device), tokens(4, 256, 5, 3, device)
    ids[1], gate = -1, torch.rand(4, device=device).half()

    def call():
        if held:
            table = torch.tensor([-1, 1, -1, 0, -1], dtype=torch.int32, device=device)
            return [fused_experts(x, *[(v[held], s[held]) for v, s in weights], ids, routed, expert_map=table)]
        layer = Experts.from_local(*weights, top_k=3, shared_intermediate=256)
        return layer(x, ids, routed), layer(x, ids, routed, shared_weights=gate), layer.expert_load()

    for got, want in zip(*on_both_paths(call, device), strict=True):
        torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("mapped, wrong", [(False, 5), (False, -2), (True, 3), (True, 1 << 40), (True, 2)])
def test_a_bad_id_counts_as_none_and_a_later_call_raises(mapped, wrong):
    weights, (x, ids, routed) = fp8_weights(5, 256, 128, CUDA), tokens(2, 256, 2, 3, CUDA)
    table = torch.tensor([4, 0, 5], dtype=torch.int32, device=CUDA) if mapped else None
    ids[1, 1] = -1
    want = fused_experts(x, *weights, ids, routed, expert_map=table)
    ids[1, 1] = wrong
    assert same_bits(fused_experts(x, *weights, ids, routed, expert_map=table), want)
    assert set(recorded_kernels()) == {SLOT_KERNELS}
    with pytest.raises(ValueError, match=f"held {5 if wrong == 2 else wrong} "):
        fused_experts(x, *weights, ids, routed, expert_map=table)


@pytest.mark.gpu
def test_layers_that_follow_each_other_in_place_see_each_others_results():
    """Each launch starts before the one before it has ended, and all share their scratch memory."""
    weights, workspace = fp8_weights(32, 2048, 256, CUDA), Workspace(1 << 24)
    batches = [tokens(2, 2048, 32, 8, CUDA) for _ in range(20)]

    def layers():
        x, ids, outs = torch.empty_like(batches[0][0]), torch.empty_like(batches[0][1]), []
        for given, given_ids, routed in batches:
            x.copy_(given), torch.add(given_ids, 0, out=ids)
            for _ in range(3):
                fused_experts(x, *weights, ids, routed, out=x, workspace=workspace)
            outs.append(x.clone())
        return torch.stack(outs)

    def replays():
        layers()
        graph, out = capture(layers)
        return torch.stack([(graph.replay(), out.clone())[1] for _ in range(20)])

    got, want = on_both_paths(replays)
    assert same_bits(got, want) and got.isfinite().all() and got.any()


@pytest.mark.parametrize(
    "sizes, most_tokens",
    [
        ((8, 1.0, 128, 2048, 768), 4),
        ((8, 0.125, 16, 2048, 768), 4),
        ((4, 1.0, 32, 2880, 2880), 2),
        ((8, 1.0, 32, 7168, 2048), 1),
        ((2, 1.0, 4, 2048, 2048), 2),  # more would often meet at an expert
        ((33, 1.0, 128, 256, 256), 0),
        ((8, 1.0, 128, 16400, 256), 0),
        ((8, 1.0, 128, 256, 200), 0),
        ((8, 0.0, 0, 256, 256), 0),
    ],
)
def test_the_tokens_up_to_which_a_layer_runs_by_slot(sizes, most_tokens):
    assert [count for count in range(9) if pays(SlotSizes(count, *sizes, 2))] == [*range(1, most_tokens + 1)]


@pytest.mark.parametrize("weight_format", WEIGHT_FORMATS)
def test_a_plan_covers_the_columns_and_fits_an_sm(weight_format):
    for hidden, intermediate in [(16, 16), (16384, 16), (16, 16384), (16384, 16384), (2880, 2880), (7168, 256)]:
        for count, slots, share in [(1, 1, 0.01), (1, 32, 1.0), (4, 8, 1.0)]:
            plans = plan_slots(SlotSizes(count, slots, share, 64, hidden, intermediate, 2), weight_format, 132)
            for plan, columns in zip(plans, (intermediate, hidden), strict=True):
                assert (plan.parts - 1) * plan.strips * 64 < columns <= plan.parts * plan.strips * 64
                assert 1 <= plan.stages <= 6 and plan.shared_bytes <= SHARED_BYTES


@pytest.mark.parametrize("count", [1, 4])
def test_the_queried_workspace_holds_the_sums_of_wide_experts(count):
    weights, batch = fp8_weights(4, 128, 2048), tokens(count, 128, 4, 3)
    memory = torch.empty(query_fused_experts(count, 3, 4, 128, 2048, device="cpu").workspace_bytes, dtype=torch.uint8)
    with fake_device():
        fused_experts(batch[0], *weights, *batch[1:], workspace=Workspace.over(memory))
        assert recorded_kernels() == [SLOT_KERNELS]  # a call that overflows is not recorded
