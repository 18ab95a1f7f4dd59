"""Which kernels run a layer depends on its batch. The bits do not."""

import random

import pytest
import torch

from helpers import CUDA, fp8_weights, poison, random_fp8, same_bits, strided, tokens
from internals import recorded_kernels
from moe_kernels import grouped_gemm, grouped_swiglu, launch_cache
from moe_kernels.formats import ExpertKind
from moe_kernels.jit import programs
from moe_runtime import Experts, Workspace, expert_mlp

pytestmark = pytest.mark.gpu


def in_two_gemms(rows, gate_up, down, counts, row_weights):
    out = torch.zeros(rows[0].shape, dtype=torch.bfloat16, device=CUDA)
    return grouped_gemm(grouped_swiglu(rows, gate_up, counts, row_weights), down, counts, out)


@pytest.mark.parametrize("seed", range(60))
def test_one_launch_has_the_bits_of_two(seed):
    draw = random.Random(seed)
    experts, masked = draw.choice([1, 2, 7, 32, 33, 100, 257, 512]), seed % 2
    hidden, intermediate = (128 * draw.randint(1, 9 if experts < 200 else 3) for _ in range(2))
    sizes = [draw.choice([0, 0, 1, draw.randint(0, 40), draw.randint(0, 200)]) for _ in range(experts)]
    shape = (experts, max(*sizes, 1)) if masked else (sum(sizes) + draw.randint(1, 9),)
    if seed % 5 == 0:  # wrong counts are cut to the tensors
        sizes[draw.randrange(experts)], sizes[draw.randrange(experts)] = -3, 2**31 - 1
    values, scales = random_fp8(*shape, hidden, device=CUDA)
    counts = torch.tensor(sizes, dtype=torch.int32, device=CUDA)
    row_weights = strided(torch.rand(shape, device=CUDA)) if seed % 3 else None
    args = (values, strided(scales)), *fp8_weights(experts, hidden, intermediate, CUDA), counts, row_weights
    want, workspace = (
        in_two_gemms(*args),
        Workspace(Workspace.bytes_for_rows(values[..., 0].numel(), hidden, intermediate)),
    )
    out = torch.empty_like(want)
    launch_cache.clear()
    for _ in range(3):
        poison(workspace, CUDA)
        assert same_bits(expert_mlp(*args, out.zero_(), workspace, expected_rows=draw.choice([1, 64])), want)
    assert set(recorded_kernels()) == {("clear", "mlp")}


@pytest.mark.parametrize("shared", [0, 1])
def test_a_token_has_the_same_bits_on_every_path(shared):
    weights, batch = fp8_weights(24 + shared, 512, 1152, CUDA), tokens(3000, 512, 24, 4, CUDA)
    layer = Experts.from_local(*weights, top_k=4, shared_intermediate=1152 * shared)
    want = layer(*batch)
    for count in (1, 2, 16, 100, 300, 405, 500, 600, 1000, 2000):
        poison(layer.workspace, CUDA)
        assert same_bits(layer(*(t[-count:] for t in batch)), want[-count:]), count
    paths = {tuple(launch[0] for launch in recording.launches) for recording in launch_cache.recordings()}
    first, gathering = (programs.first_gemm(ExpertKind(), gathers) for gathers in (False, True))
    assert paths == {
        (programs.slot_gemms(ExpertKind()),) * 2,
        ("permute", programs.both_gemms(ExpertKind()), "rows"),
        ("permute", gathering, programs.bf16_gemm(), "rows"),
        ("permute_many", gathering, programs.bf16_gemm(), "rows"),
        ("routing", "rows", first, programs.bf16_gemm(), "rows"),
    }


@pytest.mark.parametrize("routing", ["even", "skewed", "half_unused"])
@pytest.mark.parametrize("experts, hidden, intermediate", [(16, 128, 768), (40, 400, 656), (70, 2048, 1024)])
def test_rows_that_are_copied_ahead_of_their_tiles_keep_their_bits(experts, hidden, intermediate, routing):
    """The large batch's first GEMM copies its rows, and its second starts early. The small ones take one launch."""
    weights, (x, ids, router_weights) = (
        fp8_weights(experts, hidden, intermediate, CUDA),
        tokens(7001, hidden, experts, 8, CUDA),
    )
    if routing == "skewed":
        ids = ids * ids // experts
    elif routing == "half_unused":
        ids = ids.where(torch.rand(ids.shape, device=CUDA) < 0.5, -1)
    layer, batch = Experts.from_local(*weights, max_tokens=len(x)), (x, ids, router_weights)
    want = torch.cat([layer(*part) for part in zip(*(t.split(128) for t in batch), strict=True)])
    for _ in range(5):
        poison(layer.workspace, CUDA)
        assert same_bits(layer(*batch), want)


@pytest.mark.parametrize("count", [1, 5, 64, 700, 2500, 8192])
def test_hundreds_of_calls_on_two_streams_at_once_keep_their_bits(count):
    """The two launches compete for the SMs, so neither has all its CTAs running."""
    weights, streams = fp8_weights(128, 2048, 768, CUDA), [torch.cuda.Stream() for _ in range(2)]
    layers = [Experts.from_local(*weights, max_tokens=count) for _ in streams]
    batches = [tokens(count, 2048, 128, 8, CUDA) for _ in range(3)]
    want, wrong = [layers[0](*batch) for batch in batches], torch.zeros(2, dtype=torch.int64, device=CUDA)
    torch.cuda.synchronize()
    for turn in range(100):
        for i, (layer, stream) in enumerate(zip(layers, streams, strict=True)):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(5_000_000 * (turn % 25 == 0))  # lets the host run ahead
                wrong[i] += (layer(*batches[(turn + i) % 3]) != want[(turn + i) % 3]).sum()
    torch.cuda.synchronize()
    assert wrong.tolist() == [0, 0]
