"""Every MoE family in the installed transformers, against transformers' own results and the table in the docs."""

import contextlib
import copy
import re
from pathlib import Path

import pytest
import torch
import transformers
from families import installed_families, tiny_family
from packaging.version import Version

from helpers import FP8_ERROR, error, same_bits
from moe_runtime import load_model, parallelize
from moe_runtime.models.parallelize import layers_of

TABLE_RELEASE = 5, 27  # of transformers
TOKENS = torch.arange(48).view(2, 24) * 5
MODEL_ERROR = 2 * FP8_ERROR  # through two layers, which in some families normalise the experts' output


def documented():
    """For each family, what `parallelize`, `load_model` and training do: "Yes", or words of their refusal."""
    text = (Path(__file__).parents[2] / "docs/models.md").read_text().partition("\n## Families\n")[2]
    rows = [line.strip("| ").split(" | ") for line in text.partition("\n## ")[0].splitlines() if line[:3] == "| `"]
    return {family: cells for names, *cells in rows for family in re.findall(r"`(\w+)`", names)}


def logits_of(model):
    torch.manual_seed(0)  # a diffusion model draws its canvas
    return getattr(model, "thinker", model)(TOKENS, use_cache=False).logits


def blocks_of(model):
    return [module for module in model.modules() if hasattr(getattr(module, "experts", None), "down_proj")]


@torch.no_grad()
def check_serving(theirs, ours):
    """The logits, and each experts module alone: beside a shared expert and the residual it may count for little."""
    calls, twins = [], dict(zip(theirs.modules(), ours.modules(), strict=True))
    modules = [block if "Llama4" in type(block).__name__ else block.experts for block in blocks_of(theirs)]
    hooks = [module.register_forward_hook(lambda *call: calls.append(call), with_kwargs=True) for module in modules]
    want = logits_of(theirs)
    for hook in hooks:
        hook.remove()
    parallelize(ours, max_tokens=64)
    assert calls and len(layers_of(ours)) == len(modules)
    for module, args, kwargs, out in calls:
        got = twins[module](*args, **kwargs)
        assert 0 < (error(got[0], out[0]) if isinstance(out, tuple) else error(got, out)) < FP8_ERROR
    assert 0 < error(logits_of(ours), want) < MODEL_ERROR


@torch.no_grad()
def check_loading(theirs, folder):
    theirs.save_pretrained(folder)
    loaded = load_model(folder, device="cpu", max_tokens=64)
    assert same_bits(logits_of(loaded), logits_of(parallelize(copy.deepcopy(theirs), max_tokens=64)))


def gradients_of(model):
    """By the names that the parameters have in transformers."""
    logits = logits_of(model)
    logits.backward(torch.randn(logits.shape, generator=torch.Generator().manual_seed(1)))
    return {
        re.sub(r"parallel\.(gate_up|down)$", r"\1_proj", name): weight.grad
        for name, weight in model.named_parameters()
        if weight.grad is not None
    }


def check_training(theirs):
    got = gradients_of(parallelize(copy.deepcopy(theirs), trainable=True, max_tokens=64))
    want = gradients_of(copy.deepcopy(theirs))
    assert got.keys() == want.keys()
    experts = [name for name in want if re.search(r"\.experts\.(gate_up|down)_proj$", name)]
    assert experts
    for names in *([name] for name in experts), [name for name in want if name not in experts]:
        ours, own = (torch.cat([each[name].flatten() for name in names]) for each in (got, want))
        assert error(ours, own) < MODEL_ERROR, names[0]


def checks_of(family, folder):
    model = tiny_family(family)
    return (
        lambda: check_serving(model, copy.deepcopy(model)),
        lambda: check_loading(model, folder),
        lambda: check_training(model),
    )


@pytest.mark.parametrize("family", installed_families())
def test_a_family_does_what_the_docs_say(family, tmp_path):
    if family not in documented():
        assert Version(transformers.__version__).release[:2] > TABLE_RELEASE, "the table in docs/models.md lacks it"
        for check in checks_of(family, tmp_path):  # a newer family has to be right or refused
            with contextlib.suppress(ValueError):
                check()
        return
    for check, cell in zip(checks_of(family, tmp_path), documented()[family], strict=True):
        if cell == "Yes":
            check()
        else:
            with pytest.raises(ValueError, match=re.escape(cell.removeprefix("No: "))):
                check()


def test_the_checks_fail_on_experts_that_are_slightly_wrong(monkeypatch):
    model = tiny_family("qwen2_moe")
    changed = copy.deepcopy(model)
    blocks_of(changed)[-1].experts.down_proj.data *= 1.1
    with pytest.raises(AssertionError):
        check_serving(model, changed)
    monkeypatch.setitem(globals(), "parallelize", lambda *a, real=parallelize, **k: real(*a, gradient_scale=1.2, **k))
    with pytest.raises(AssertionError, match=r"experts\.gate_up_proj"):
        check_training(model)
