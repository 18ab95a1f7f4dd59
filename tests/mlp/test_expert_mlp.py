import pytest
import torch

from accuracy import (
    assert_accurate,
    quantized_layer,
)
from helpers import (
    CUDA,
    capture,
    float_weights,
    fp8_weights,
    poison,
    same_bits,
    strided,
)
from internals import idle_arenas
from moe_kernels import quantize, quantize_weights
from moe_runtime import Workspace, expert_mlp

COUNTS = [3, 0, 150, 40]


def inputs(device, hidden=256, intermediate=128):
    rows = torch.randn(sum(COUNTS), hidden, device=device).bfloat16()
    return rows, *fp8_weights(4, hidden, intermediate, device), torch.tensor(COUNTS, device=device)


@pytest.mark.parametrize("hidden, intermediate", [(256, 128), (100, 72), (130, 321)])
def test_both_layouts_match_the_oracle_and_each_other(device, hidden, intermediate):
    rows, gate_up, down, counts = inputs(device, hidden, intermediate)
    row_weights = torch.rand(len(rows), device=device)
    owners = torch.arange(4, device=device).repeat_interleave(counts)
    got = expert_mlp(rows, gate_up, down, counts, row_weights)
    assert got.dtype == torch.bfloat16
    assert_accurate(got, quantized_layer(rows, owners[:, None], row_weights[:, None], gate_up, down))

    live = torch.arange(151, device=device) < counts[:, None]
    padded, padded_weights = rows.new_full((4, 151, hidden), torch.nan), row_weights.new_full((4, 151), torch.nan)
    padded[live], padded_weights[live] = rows, row_weights
    for source in (padded, strided(padded), quantize(padded)):
        out = torch.zeros_like(padded)
        assert expert_mlp(source, gate_up, down, counts, strided(padded_weights), out) is out
        assert same_bits(out[live], got) and not out[~live].any()


def test_the_output_may_reuse_the_rows_memory(device):
    experts = 256 if device.type == "cuda" else 4  # so many that the first are done before the last begin
    weights, counts = fp8_weights(experts, 512, 128, device), torch.full((experts,), 16, device=device)
    values, scales = quantize(torch.randn(16 * experts, 512, device=device))
    want = expert_mlp((values, scales), *weights, counts)
    out = torch.empty_like(want)
    inside = out.view(values.dtype).view(2, *values.shape)[0].copy_(values)
    assert same_bits(expert_mlp((inside, scales), *weights, counts, out=out), want)


def test_every_form_of_the_weights_gives_the_same_bits(device):
    rows, _, _, counts = inputs(device)
    gate_up, down = float_weights(4, 256, 128, device)
    want = expert_mlp(rows, quantize_weights(gate_up), quantize_weights(down), counts)
    gate, up = gate_up.chunk(2, 1)
    for form in (gate_up, (gate, up), (quantize_weights(gate), quantize_weights(up)), [gate, quantize_weights(up)]):
        assert same_bits(expert_mlp(rows, form, down, counts), want)


def test_workspace_size_is_known_beforehand_and_its_contents_do_not_matter(device):
    args = inputs(device)
    workspace = Workspace(Workspace.bytes_for_rows(sum(COUNTS), 256, 128))
    before = workspace.nbytes
    poison(workspace, device)
    got = expert_mlp(*args, workspace=workspace)
    assert workspace.nbytes == before == idle_arenas(workspace, device)[0].used
    poison(workspace, device)
    assert same_bits(got, expert_mlp(*args))


@pytest.mark.parametrize("shape, experts", [((0, 256), 4), ((4, 0, 256), 4), ((0, 256), 0), ((0, 5, 256), 0)])
def test_no_rows(device, shape, experts):
    rows, counts = torch.zeros(shape, device=device), torch.zeros(experts, dtype=torch.int32, device=device)
    assert expert_mlp(rows, *fp8_weights(experts, 256, 128, device), counts).shape == shape


def test_with_out_backward_raises_instead_of_dropping_gradients():
    rows, *rest = inputs("cpu")
    out = expert_mlp(rows.requires_grad_(), *rest, out=torch.empty(rows.shape, dtype=torch.bfloat16))
    with pytest.raises(NotImplementedError, match="no backward"):
        out.sum().backward()


@pytest.mark.gpu
def test_replay_follows_the_counts():
    rows, gate_up, down, counts = inputs(CUDA)
    graph, out = capture(lambda: expert_mlp(rows, gate_up, down, counts))
    counts.copy_(counts.flip(0))
    graph.replay()
    assert same_bits(out, expert_mlp(rows, gate_up, down, counts))


def test_errors_name_the_argument():
    rows, gate_up, down, counts = inputs("cpu")
    arguments = {"rows": rows, "gate_up": gate_up, "down": down, "counts": counts}
    for change, message in [
        ({"rows": rows[:, :100]}, r"down\[0\] has shape \[4, 256, 128\]; it must be \[E, 100, I\]"),
        ({"gate_up": gate_up[0]}, "gate_up is an FP8 tensor without scales"),
        ({"gate_up": (gate_up[0], torch.ones(4, 256, 2))}, r"gate_up\[1\] \(one scale per 128x128 block\) has shape"),
        ({"down": None}, "down has type NoneType"),
        ({"counts": COUNTS}, "counts has type list; it must be a tensor"),
        ({"row_weights": torch.ones(3)}, r"row_weights has shape \[3\]; it must be \[193\]"),
        ({"out": rows.float()}, "out has dtype torch.float32; it must be torch.bfloat16"),
        ({"out": rows[:1].expand_as(rows)}, "its elements may not share memory"),
        ({"workspace": 5}, "workspace has type int"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            expert_mlp(**{**arguments, **change})
