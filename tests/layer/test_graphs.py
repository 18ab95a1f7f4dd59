"""CUDA graphs, streams and host waits, on one rank."""

import pytest
import torch

from accuracy import (
    assert_accurate,
    quantized_layer,
)
from helpers import CUDA, capture, error, float_weights, same_bits, tokens
from moe_kernels import backend, reference
from moe_runtime import Experts, Workspace

pytestmark = pytest.mark.gpu
E, H, WIDTH, K = 8, 256, 128, 4


def make_layer(**options):
    return Experts.from_weights(*float_weights(E, H, WIDTH, CUDA), **{"top_k": K, "max_tokens": 256, **options})


def refill(batch):
    for target, source in zip(batch, tokens(len(batch[0]), H, E, K), strict=True):
        target.copy_(source)


@pytest.mark.parametrize("layout", ["contiguous", "masked"])
@pytest.mark.parametrize("warm", [False, True])
def test_batch_sizes_share_a_pool_and_replay_with_new_routing(layout, warm):
    layer, pool = make_layer(layout=layout), torch.cuda.graph_pool_handle()
    if warm:
        layer.warmup()
    batches = [tokens(count, H, E, K, CUDA) for count in (128, 16, 1, 600)]
    graphs = [capture(lambda batch=batch: layer(*batch), pool) for batch in batches]
    for index in (2, 0, 3, 1, 2):
        refill(batches[index])
        graphs[index][0].replay()
        assert same_bits(graphs[index][1], layer(*batches[index]))


def test_a_graph_survives_larger_calls_a_growing_workspace_and_new_weights():
    workspace = Workspace()
    layer, batch = make_layer(workspace=workspace), tokens(16, H, E, K, CUDA)
    want = layer(*batch)
    graph, out = capture(lambda: layer(*batch))
    large = tokens(3000, H, E, K, CUDA)
    layer(*large)
    make_layer(workspace=workspace, max_tokens=4096)(*large)
    bystanders = [torch.zeros(layer.workspace_bytes, dtype=torch.uint8, device=CUDA) for _ in range(8)]
    graph.replay()
    assert same_bits(out, want) and not any(tensor.any() for tensor in bystanders)
    weights = float_weights(E, H, WIDTH, CUDA)
    layer.load_weights(*weights)
    graph.replay()
    assert_accurate(out, quantized_layer(*batch, *weights))


def test_a_bad_id_in_a_replay_is_recorded():
    layer, batch = make_layer(), tokens(4, H, E, K, CUDA)
    layer.warmup()
    graph, _ = capture(lambda: layer(*batch))
    batch[1][2, 0] = 99
    graph.replay()
    with pytest.raises(ValueError, match="expert_ids held 99"):
        layer.check()


@pytest.mark.parametrize("layout", ["contiguous", "masked"])
def test_the_host_never_waits(layout):
    layer, batches = make_layer(layout=layout), [tokens(count, H, E, K, CUDA) for count in (0, 1, 100, 700)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        outs = [layer(*batch) for batch in batches]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(same_bits(out, layer(*batch)) for out, batch in zip(outs, batches, strict=True))


def test_calls_follow_their_streams_and_take_turns_in_the_workspace():
    layer, batches = make_layer(), [tokens(200, H, E, K, CUDA) for _ in range(6)]
    want, got, streams = [layer(*batch) for batch in batches], [], [torch.cuda.Stream() for _ in range(2)]
    late = [torch.full_like(batch[1], -1) for batch in batches]
    torch.cuda.synchronize()
    for i, (x, ids, weights) in enumerate(batches):
        with torch.cuda.stream(streams[i % 2]):
            torch.cuda._sleep(2_000_000)
            torch.add(ids, 0, out=late[i])
            got.append(layer(x, late[i], weights))
    torch.cuda.synchronize()
    assert all(same_bits(a, b) for a, b in zip(got, want, strict=True))


def test_another_gpu_runs_the_reference_and_says_so_once(monkeypatch):
    weights, batch = float_weights(E, H, WIDTH, CUDA), tokens(50, H, E, K, CUDA)
    want = Experts.from_weights(*weights, top_k=K)(*batch)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (8, 0))
    backend.kernels_for.cache_clear()
    try:
        with pytest.warns(UserWarning, match="compute capability 8.0") as caught:
            got = Experts.from_weights(*weights, top_k=K)(*batch)
        assert len(caught) == 1 and backend.kernels_for(CUDA) is reference
    finally:
        backend.kernels_for.cache_clear()
    assert error(got, want) < 0.015
