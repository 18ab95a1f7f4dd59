"""Every MoE family in the installed transformers, against transformers' own results and the tables in the docs."""

import contextlib
import copy
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from packaging.version import Version
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy

from families import assert_same_checkpoint, blocks_of, installed_families, is_fused, tiny_family
from helpers import FP8_ERROR, error, same_bits
from moe_runtime import load_model, parallelize, save_model
from moe_runtime.models.model_experts import Form
from moe_runtime.models.parallelize import layers_of
from tiny_models import save_checkpoint
from training_runs import TEXTS, train, write_data

TABLE_RELEASE = 5, 27  # of transformers
TOKENS = torch.arange(48).view(2, 24) * 5
MODEL_ERROR = 2 * FP8_ERROR  # through two layers, which in some families normalise the experts' output
FLAGSHIPS = ["deepseek_v4", "gemma4", "gpt_oss", "llama4", "minimax_m3_vl", "nemotron_h", "qwen3_5_moe"]
UNUSUAL = ["aria", "diffusion_gemma", "ergo", "inkling2", "openai_privacy_filter", "qwen3_omni_moe"]
STACK = re.compile(r"\.experts\.(gate_up|up|down)_proj(_bias)?$")


def table(heading):
    """The cells of each family that the table under this heading names."""
    text = (Path(__file__).parents[2] / "docs/models.md").read_text().partition(f"# {heading}\n")[2]
    rows = [line.strip("| ").split(" | ") for line in text.partition("\n#")[0].splitlines() if line[:3] == "| `"]
    return {family: cells for names, *cells in rows for family in re.findall(r"`(\w+)`", names)}


@contextlib.contextmanager
def as_documented(family, user):
    """Expects the refusal that the docs give for this function or command, if they give one."""
    users, reason, *_ = table("Refusals").get(family, ("", ""))
    if users == "All" or f"`{user}`" in users:
        with pytest.raises(ValueError, match=re.escape(reason)):
            yield
    elif family in table("Families"):
        yield
    else:  # a newer family has to be right or refused
        assert Version(transformers.__version__).release[:2] > TABLE_RELEASE, "the tables in docs/models.md lack it"
        with contextlib.suppress(ValueError):
            yield


def text_model(model):
    return getattr(model, "thinker", model)


def logits_of(model):
    torch.manual_seed(0)  # a diffusion model draws its canvas
    return text_model(model)(TOKENS.to(model.device), use_cache=False).logits


def first(out):
    return out[0] if isinstance(out, tuple) else out


@torch.no_grad()
def check_serving(theirs, ours, **options):
    """The logits, and each experts module alone: beside a shared expert and the residual it may count for little."""
    calls, twins = [], dict(zip(theirs.modules(), ours.modules(), strict=True))
    modules = [module for block in blocks_of(theirs) for module in (block, block.experts)]
    hooks = [module.register_forward_hook(lambda *call: calls.append(call), with_kwargs=True) for module in modules]
    want = logits_of(theirs)
    for hook in hooks:
        hook.remove()
    parallelize(ours, max_tokens=64, **options)
    assert calls and all(layers_of(block) for block in blocks_of(ours))
    replaced = {twins[block] for block in blocks_of(theirs) if "forward" in vars(twins[block])}
    compared = replaced | {block.experts for block in blocks_of(ours) if block not in replaced}
    for module, args, kwargs, out in calls:
        if twins[module] in compared:
            assert 0 < error(first(twins[module](*args, **kwargs)), first(out)) < FP8_ERROR
    assert 0 < error(logits_of(ours), want) < MODEL_ERROR


def check_fusions(family, theirs):
    check_serving(theirs, ours := copy.deepcopy(theirs), fuse_shared=True)
    routers = family == "llama4" or any(map(is_fused, ours.modules()))  # test_fusions.py looks into Llama-4's block
    shared = any("shared_intermediate" in repr(layer) for layer in layers_of(ours))
    cells = ["Yes" if fused else "No" for fused in (routers, shared)]
    assert cells == table("Families").get(family, cells)


@torch.no_grad()
def check_loading(theirs, folder):
    theirs.save_pretrained(folder)
    loaded = load_model(folder, device=theirs.device, max_tokens=64)
    assert same_bits(logits_of(loaded), logits_of(parallelize(copy.deepcopy(theirs), max_tokens=64)))


def check_saving(theirs, folder):
    theirs.save_pretrained(folder / "theirs")
    save_model(ours := parallelize(copy.deepcopy(theirs), trainable=True, max_tokens=64), folder / "ours")
    assert_same_checkpoint(folder / "ours", folder / "theirs")
    want = copy.deepcopy(ours.state_dict())
    for parameter in ours.parameters():
        parameter.data.fill_(7)
    ours.load_state_dict(load_file(folder / "ours" / "model.safetensors"), strict=False)  # as Trainer resumes
    torch.testing.assert_close(ours.state_dict(), want, rtol=0, atol=0)


def gradients_of(model):
    logits = logits_of(model)
    logits.backward(torch.randn(logits.shape, generator=torch.Generator().manual_seed(1)).to(logits.device))
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def as_master(model, name, tensor):
    """The name and the layout that the docs give a parameter of transformers' after `parallelize`."""
    if not (match := STACK.search(name)):
        return name, tensor
    module, part = model.get_submodule(name.rpartition(".")[0]), "down" if match[1] == "down" else "gate_up"
    if not match[2] and getattr(module, "is_transposed", True):
        tensor = tensor.mT
    if part == "gate_up" and not getattr(module, "is_concatenated", True):
        tensor = torch.cat([tensor[:, ::2], tensor[:, 1::2]], 1)
    return STACK.sub(f".experts.parallel.{part}{match[2] or ''}", name), tensor


def check_gradients(theirs):
    """transformers' experts pass on the values of ours, which `check_serving` has judged, with their own gradients.

    Otherwise sharp attention, as Gemma-4's, would turn the forward pass's rounding into other gradients altogether.
    """

    def on_ours(_, args, out):
        outputs.append(out.detach().clone())
        args[2].register_hook(slots[0].append)

    def on_theirs(_, args, out):
        args[2].register_hook(slots[1].append)
        return out - out.detach() + outputs.pop(0)

    ours, theirs = parallelize(copy.deepcopy(theirs), trainable=True, max_tokens=64), copy.deepcopy(theirs)
    outputs, slots = [], ([], [])
    for block, twin in zip(blocks_of(ours), blocks_of(theirs), strict=True):
        if "forward" not in vars(block):  # Llama-4's calls its layer directly, and test_fusions.py has its router
            block.experts.register_forward_hook(on_ours), twin.experts.register_forward_hook(on_theirs)
    got = gradients_of(ours)
    want = dict(as_master(theirs, *each) for each in gradients_of(theirs).items())
    experts = [name for name in want if ".experts." in name]
    assert got.keys() == want.keys() and experts
    for names in *([name] for name in experts), [name for name in want if name not in experts]:
        assert error(*(torch.cat([each[name].flatten() for name in names]) for each in (got, want))) < MODEL_ERROR, (
            names[0]
        )
    for own, other in zip(*slots, strict=True):  # of the router weights, whose order in a token may differ
        assert error(own.sort().values, other.sort().values) < MODEL_ERROR


def check_family(family, device, folder):
    model = tiny_family(family).to(device)
    with as_documented(family, "parallelize"):
        check_serving(model, copy.deepcopy(model))
        check_fusions(family, model)
        check_gradients(model)
        check_saving(model, folder)
    with as_documented(family, "load_model"):
        check_loading(model, folder / "source")


@pytest.mark.parametrize("family", sorted(set(installed_families()) - set(FLAGSHIPS)))
def test_a_family_does_what_the_docs_say(family, tmp_path):
    check_family(family, "cpu", tmp_path)


@pytest.mark.parametrize("family", sorted(set(installed_families()) & set(FLAGSHIPS)))
def test_a_flagship_does_what_the_docs_say(family, device, tmp_path):
    check_family(family, device, tmp_path)


def test_at_most_four_families_are_refused_anything():
    assert 0 < len(table("Refusals")) <= 4


@pytest.fixture(scope="module")
def tokenizer_files(tmp_path_factory):
    return list(Path(save_checkpoint(tmp_path_factory.mktemp("tokenizer"))).glob("tokenizer*"))


def plain_model(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    return text_model(getattr(transformers, config.architectures[0]).from_pretrained(folder))


def check_command(family, device, folder, tokenizer_files):
    """AdamW's first step moves each weight by the learning rate against its gradient, which transformers gives too."""
    tiny_family(family).save_pretrained(source := folder / "source")
    for path in tokenizer_files:
        shutil.copy(path, source)
    rate, whole = 1e-4, {"batch_size": len(TEXTS), "sequence_length": 64}
    result = train(source, write_data(folder), folder / "run", 1, device=device, learning_rate=rate, **whole)
    after, tokenizer = plain_model(result["export"]), transformers.AutoTokenizer.from_pretrained(result["export"])
    before = type(after).from_pretrained(source, config=after.config)
    rows = [torch.tensor([*tokenizer(text).input_ids, tokenizer.eos_token_id]) for text in TEXTS]
    logits = torch.cat([before(row[None, :-1], use_cache=False).logits[0] for row in rows])
    (loss := cross_entropy(logits, torch.cat([row[1:] for row in rows]))).backward()
    assert result["first_loss"] == pytest.approx(loss.item(), rel=0.01)
    stacks = {name: own for name, own in before.named_parameters() if STACK.search(name) and own.grad is not None}
    assert stacks
    for name, own in stacks.items():
        step, gradient = (after.get_parameter(name) - own).detach(), own.grad
        expected = -rate * gradient / (gradient.abs() + 1e-8)
        assert (step * gradient).sum() / (expected * gradient).sum() > 0.85 and step.abs().max() < 1.01 * rate, name


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(family, marks=[] if family in UNUSUAL else pytest.mark.slow)
        for family in sorted(set(installed_families()) - set(FLAGSHIPS))
    ],
)
def test_train_exports_a_familys_step(family, tmp_path, tokenizer_files):
    with as_documented(family, "train"):
        check_command(family, "cpu", tmp_path, tokenizer_files)


@pytest.mark.parametrize("family", sorted(set(installed_families()) & set(FLAGSHIPS)))
def test_train_exports_a_flagships_step(family, device, tmp_path, tokenizer_files):
    check_command(family, device, tmp_path, tokenizer_files)


def test_the_checks_fail_on_experts_that_are_slightly_wrong(monkeypatch):
    model = tiny_family("qwen2_moe")
    changed = copy.deepcopy(model)
    blocks_of(changed)[-1].experts.down_proj.data *= 1.1
    with pytest.raises(AssertionError):
        check_serving(model, changed)
    monkeypatch.setitem(globals(), "parallelize", lambda *a, real=parallelize, **k: real(*a, gradient_scale=1.2, **k))
    with pytest.raises(AssertionError, match=r"experts\.parallel\.gate_up"):
        check_gradients(model)


def test_the_check_fails_on_an_export_whose_rows_do_not_alternate(monkeypatch, tmp_path, tokenizer_files):
    monkeypatch.setattr(Form, "in_module_layout", lambda form, _, rows: form.matrices(rows) if rows.dim() > 2 else rows)
    with pytest.raises(AssertionError, match=r"experts\.gate_up_proj"):
        check_command("gpt_oss", "cpu", tmp_path, tokenizer_files)
