"""Checks of what single calls return, and of their gradients."""

from functools import partial
from typing import Any

import torch

from moe_dispatch import PeerError
from moe_runtime.testing.accuracy import all_same, assert_accurate, assert_gradients_accurate, same_bits
from moe_runtime.testing.calls import gradients, in_steps, poison, raises
from moe_runtime.testing.inputs import float_weights, fp8_weights, strided
from moe_runtime.testing.oracle import quantized_gradients, quantized_layer
from moe_runtime.testing.subject import LAYOUTS, WIDTH, E, K, Skipped, Subject, assert_as_on_one_rank
from moe_scheduling import plan_placement


def any_sizes(s: Subject) -> None:
    for experts, hidden, width in [(E, s.hidden, WIDTH), (1, s.odd_hidden, 40)]:  # with one, some ranks hold none
        layer, alone = s.layers(fp8_weights(experts, hidden, width, s.device))
        assert len(layer.local_experts) <= -(-experts // s.size)
        for layout, counts, top_k in [
            ("contiguous", (100, 37, 1), K),
            ("contiguous", (0, 5, 0), K - 1),
            ("contiguous", (0,), K),
            ("auto", (3, 250, 101), K),  # in chunks, of which the ranks have different numbers
            ("masked", (16, 1, 7), K),
            ("masked", (0, 16, 0), K - 1),
            ("masked", (0,), K),
        ]:
            batch = s.tokens(counts, hidden, experts, top_k)
            poison(layer.workspace, s.device)
            got = layer(*batch, layout=layout)
            assert_as_on_one_rank(got, alone(*batch), f"the {layout} output for {counts} tokens")
            assert same_bits(got, layer(*batch, layout=layout))
        layer.check()


def any_types_and_strides(s: Subject) -> None:
    weights = s.weights()
    layer = s.layer(weights)
    for layout, dtype in zip(LAYOUTS, (torch.float32, torch.float16), strict=True):
        x, ids, routed = s.tokens((16, 9))
        x, routed = x.to(dtype), routed.masked_fill(ids < 0, torch.nan).to(dtype)
        got = layer(strided(x), strided(ids.int()), strided(routed), layout)
        assert got.dtype == dtype
        assert_accurate(got, quantized_layer(x, ids, routed, *weights), what=f"the {layout} output")


def torchs_deterministic_mode(s: Subject) -> None:
    layer, batch = s.layer(s.weights()), s.tokens((16, 5))
    want = [layer(*batch, layout) for layout in LAYOUTS]
    torch._C._set_deterministic_algorithms(True)  # the public function imports the compiler, which takes seconds
    if s.is_deepep:
        with raises(RuntimeError, "fill_uninitialized_memory is True"):
            layer(*batch)
    else:
        assert all_same([in_steps(layer, *batch, layout) for layout in LAYOUTS], want)
    torch._C._set_deterministic_algorithms(False)


def a_shared_expert(s: Subject, **options: Any) -> None:
    shared = [w[0] for w in float_weights(1, s.hidden, 200, s.device)]
    layer, alone = s.layers(s.weights(), shared=shared, **options)
    for layout, counts, top_k in [("contiguous", (150, 0, 9), K), ("masked", (16, 3, 0), K), ("masked", (2, 3, 4), 1)]:
        batch = s.tokens(counts, top_k=top_k)
        gate = batch[2][:, 0] if top_k == K else None
        got, want = layer(*batch, layout, shared_weights=gate), alone(*batch, shared_weights=gate)
        assert_as_on_one_rank(got, want, f"the {layout} output for {counts} tokens", exactly=bool(options))
    layer.check()


def one_ranks_bits(s: Subject) -> None:
    if not s.is_invariant:
        with raises(ValueError, "batch_invariant is True"):
            s.layer(s.weights(), batch_invariant=True).warmup()
        raise Skipped("the transport refuses batch_invariant, as it should")
    weights, order = float_weights(E, 200, WIDTH, s.device), torch.randperm(E).tolist()
    replicas = plan_placement(list(range(E)), s.size, 2 * (s.size > 1))
    for placement in (None, [order[rank :: s.size] for rank in range(s.size)], replicas):
        layer, alone = s.layers(weights, placement, batch_invariant=True)
        for layout, counts, top_k in [("contiguous", (150, 0, 9), K), ("masked", (16, 3, 0), K), ("masked", (2, 3), 2)]:
            batch = s.tokens(counts, 200, top_k=top_k)
            assert same_bits(layer(*batch, layout=layout), alone(*batch))
    a_shared_expert(s, batch_invariant=True)


def one_hot_expert_and_a_nan_token(s: Subject) -> None:
    for invariant in range(1 + s.is_invariant):
        layer, alone = s.layers(fp8_weights(E, s.hidden, WIDTH, s.device), max_tokens=16, batch_invariant=invariant)
        x, ids, routed = s.tokens((16,))
        ids.fill_(0)
        x[3] = torch.nan
        for layout in LAYOUTS:
            got, want = layer(x, ids, routed, layout), alone(x, ids, routed)
            assert got[3].isnan().all()
            assert_as_on_one_rank(got.nan_to_num(), want.nan_to_num(), f"the {layout} output")
        if s.is_invariant:
            assert layer.expert_load().tolist() == [2 * s.size * 16 * K] + [0] * (E - 1)


def backward(s: Subject) -> None:
    if not s.trains:
        with raises(ValueError, "trainable is True"):
            s.layer(s.weights(), trainable=True)
        raise Skipped("the transport refuses to train, as it should")
    invariant = {"batch_invariant": s.is_invariant}
    for experts, hidden, width, options in [
        (E, s.hidden, WIDTH, {}),
        (E, s.hidden, WIDTH, {**invariant, "cache_weights": True, "layout": "masked"}),
        (2, s.odd_hidden, 40, {}),  # a third rank holds no expert
    ]:
        masters = float_weights(experts, hidden, width, s.device)
        layer = s.layer(masters, trainable=True, max_tokens=230, **options)
        serving = s.layer(masters, max_tokens=230, **(invariant if options else {}))
        for counts, used in [
            ((230, 90, 140), experts - 1),  # the last expert is empty
            ((0, 200, 0), experts),  # ranks without tokens
            ((120, 0, 150), 1),  # ranks whose experts get nothing
            ((0,), experts),
        ]:
            whole, own = s.all_tokens(counts, hidden, used)
            whole.append(torch.randn(whole[0].shape).to(whole[0]))
            (gate_up, down), (x, ids, routed, grad_output) = masters, whole
            batch, want = [t[own] for t in whole], quantized_gradients(gate_up, down, x, ids, routed, grad_output)
            got = gradients(layer, *batch)
            assert_gradients_accurate(got, [t[own] for t in want[:3]] + [t[layer.local_experts] for t in want[3:]])
            assert all_same(got, gradients(layer, *batch))
            assert same_bits(got[0], serving(*batch[:3]))
            if counts[0] == 230 and width == WIDTH:
                assert all_same(got[:3], gradients(serving, *batch))  # from its inputs alone
        layer.check()


def refusals(s: Subject) -> None:
    layer, (x, ids, routed), last = s.layer(s.weights()), s.tokens((8,)), s.size - 1
    cases = [("masked", [x[:, :5], ids, routed], "x has shape"), ("contiguous", [x, ids.float(), routed], "has dtype")]
    if s.dispatcher != "local":
        cases.append(("masked", s.tokens((17,)), "x has 17 tokens; max_decode_tokens allows a masked call 16"))
    if s.device.type == "cpu":
        cases.append(("contiguous", [x, ids + 50, routed], "expert_ids held"))
    for layout, bad, message in cases:
        want = layer(x, ids, routed, layout)
        for call in (layer, partial(in_steps, layer)):
            if s.rank == last:
                with raises((TypeError, ValueError), message):
                    call(*bad, layout)
            elif layout == "masked" and not s.tells_in_decode:
                assert same_bits(call(x, ids, routed, layout), want)
            else:
                with raises(PeerError, f"rank {last} refused its input"):
                    call(x, ids, routed, layout)
                    layer.check()
            layer.check()
            assert same_bits(layer(x, ids, routed, layout), want)
    if s.device.type == "cuda":
        layer(x, ids + 50 * (s.rank == last), routed)
        if s.rank == last:
            with raises(ValueError, "expert_ids held"):
                layer.check()
        layer.check()
