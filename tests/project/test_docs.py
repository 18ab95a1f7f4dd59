"""Runs the docs' Python examples on one rank and the CPU, with small values for the names that they take as given."""

import re
import shlex
from pathlib import Path

import pytest
import torch
from test_deploy import parsed
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoModelForCausalLM, DynamicCache

import moe_kernels
import moe_runtime
import moe_scheduling
from helpers import float_weights, random_fp8, tokens
from moe_runtime.cli.generate import DEFAULT_MODEL
from ranks import run_ranks
from tiny_models import save_checkpoint, tiny_model

ROOT, E, H, T = Path(__file__).parents[2], 8, 128, 5
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SMALLER = {'"cuda"': '"cpu"', "(2, 4)": "(1, 1)", "spare_slots=4": "spare_slots=0", f'"{DEFAULT_MODEL}"': "name"}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def given(group, folder):
    (gate_up, down), (x, expert_ids, router_weights) = float_weights(E, H, H), tokens(T, H, E, 2)
    experts, model = moe_runtime.Experts.from_weights(gate_up, down, group), tiny_model("qwen3_moe")
    (w, w_scales), batch, ids = (
        random_fp8(H, H, block_rows=128),
        (x, expert_ids, router_weights),
        torch.ones(1, 4).long(),
    )
    return {
        **{module.__name__: module for module in (torch, moe_runtime, moe_scheduling)},
        **{"init_device_mesh": init_device_mesh, "AutoModelForCausalLM": AutoModelForCausalLM},
        **{"group": group, "name": folder, "name_or_folder": folder, "options": {}, "shards": 1, "expert_ranks": 1},
        **{"model": model, "config": model.config, "tokens": ids, "next_tokens": ids, "cache": DynamicCache()},
        **{"optimizer": torch.optim.SGD(model.parameters()), "experts": experts, "num_experts": E, "top_k": 2},
        **{"gate_up": gate_up, "down": down, "shared_gate_up": gate_up[0], "shared_down": down[0]},
        **{"x": x, "expert_ids": expert_ids, "router_weights": router_weights, "micro_batches": [batch] * 2},
        **{"rows": x, "counts": torch.arange(E).eq(0).int() * T, "shared_expert": torch.tanh},
        **dict.fromkeys(("logits", "router_logits"), torch.randn(T, E)),
        **{"output": f"{folder}/output", "dataset": [{"input_ids": ids[0], "labels": ids[0]}] * 2},
        **{"w": w, "w_scales": w_scales, "out": torch.empty(T, H).bfloat16()},
    }


def of_kernels(page):
    if page.name == "deep-gemm.md":
        return dict(zip(("x", "x_scales"), random_fp8(T, H), strict=True))
    if page.name != "kernels.md":
        return {}
    q, (keys, scales), ends = random_fp8(T, 32, H)[0], random_fp8(64, H), torch.full((T,), 64).int()
    logits, paged = moe_kernels.mqa_logits, moe_kernels.paged_mqa_logits
    return {
        **{"q": q, "keys": (keys, scales[:, 0]), "weights": torch.rand(T, 32), "starts": ends * 0, "ends": ends},
        **{"cache": torch.zeros(1, 64, 1, H + 4, dtype=torch.uint8), "context_lens": ends[:1]},
        **{"block_table": torch.zeros(1, 1).int(), "mqa_logits": logits},
        "paged_mqa_logits": lambda q, *args, **options: paged(q[None], *args, **options),
    }


def _examples(group, device, folder):
    for page in PAGES:
        for code in blocks(page, "python") if page.name != "clusters.md" else ():  # two_nodes.py runs that page's
            for large, small in SMALLER.items():
                code = code.replace(large, small)
            exec(compile(code, page.name, "exec"), given(group, folder) | of_kernels(page))


def test_every_python_example_runs(tmp_path):
    assert sum(len(blocks(page, "python")) for page in PAGES) > 15
    run_ranks(_examples, 1, torch.device("cpu"), save_checkpoint(tmp_path))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_take_their_options_and_links_lead_somewhere(page):
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        if line.startswith("moe-runtime") and "[" not in line:  # not a synopsis
            parsed(shlex.split(line, comments=True))
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", re.sub(r"(?s)```.*?```", "", target.read_text()), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], anchor


def test_the_contents_list_every_page():
    listed = set(re.findall(r"\]\(([\w-]+\.md)\)", (ROOT / "docs/README.md").read_text()))
    assert listed == {page.name for page in ROOT.glob("docs/*.md")} - {"README.md"}


@pytest.mark.parametrize("page", ["development.md", "kernel-design.md"])
def test_the_source_files_that_a_page_names_exist(page):
    folders = "kernels", "scheduling", "dispatch", "moe_runtime", "tests"
    paths = [path.as_posix() for folder in folders for path in (ROOT / folder).rglob("*")]
    names = re.findall(r"`([\w/]+(?:\.py|\.cuh?|/))`", (ROOT / "docs" / page).read_text())
    assert names and not [name for name in names if not any(path.endswith(f"/{name.rstrip('/')}") for path in paths)]
