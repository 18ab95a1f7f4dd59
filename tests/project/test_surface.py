"""What a release has offered keeps working. tests/released holds what version 0.1.0 described and wrote."""

import ast
import tomllib
from pathlib import Path

import pytest
import torch

from helpers import error, same_bits
from moe_runtime import Experts, Gate
from surface import SECTIONS

RELEASED = Path(__file__).parents[1] / "released"
PINNED = tomllib.loads((RELEASED / "surface.toml").read_text())
LAYERS = {
    "fp8": {},
    "shared": {"shared_intermediate": 8},
    "gated": {"gate": Gate(alpha=1.702, limit=7, shift=1), "bias": True},
    "trainable": {"trainable": True, "dtype": torch.bfloat16},
}


def parse(signature):
    """The parameters that go by position and those that go by keyword, each with its default; and * and **."""
    args = ast.parse(f"def f{signature}: pass").body[0].args
    plain = args.posonlyargs + args.args
    defaults = [None] * (len(plain) - len(args.defaults)) + args.defaults + args.kw_defaults
    every = [(p.arg, d and ast.unparse(d)) for p, d in zip(plain + args.kwonlyargs, defaults, strict=True)]
    stars = {star for star, parameter in [("*", args.vararg), ("**", args.kwarg)] if parameter}
    return every[: len(plain)], set(every[len(args.posonlyargs) :]), stars


def keeps(old, new):
    """Whether all that worked with the old form works with the new."""
    if isinstance(old, list):
        return {*old} <= {*new} and not any(name.endswith("!") for name in {*new} - {*old})
    if not (old.startswith("(") and new.startswith("(")):
        return old == new or (old, new) == ("read-only", "attribute")
    (positions, keywords, stars), (new_positions, new_keywords, new_stars) = parse(old), parse(new)
    added = {*new_positions, *new_keywords} - {*positions, *keywords}
    in_place = new_positions == positions if "*" in stars else new_positions[: len(positions)] == positions
    return in_place and keywords <= new_keywords and stars <= new_stars and all(default for _, default in added)


@pytest.mark.parametrize("section", PINNED)
def test_the_released_surface_is_whole(section):
    now = SECTIONS[section]()
    broken = [
        f"{name} was {old} and is {now.get(name, 'gone')}"
        for name, old in PINNED[section].items()
        if name not in now or not keeps(old, now[name])
    ]
    broken += [f"{name} is newly abstract" for name in now.keys() - PINNED[section] if "abstract " in now[name]]
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize(
    "old, new, is_kept",
    [
        ("(a, b=1, *, c=2)", "(a, b=1, d=None, *, e=0, c=2)", True),
        ("(a, *, c=2)", "(a, c=2)", True),
        ("(a, b)", "(b, a)", False),
        ("(a, b=1)", "(a, c=0, b=1)", False),
        ("(a, b=1)", "(a, *, b=1)", False),
        ("(a, b=1)", "(a, b=2)", False),
        ("(a, *, b=1)", "(a)", False),
        ("(a)", "(a, *, b)", False),
        ("(a)", "(a, /)", False),
        ("(a, **options)", "(a)", False),
        ("attribute", "read-only", False),
        (["--a=1"], ["--b", "--a=1"], True),
        (["--a=1"], ["--a=2"], False),
        (["--a=1"], ["--a=1", "--b!"], False),
    ],
)
def test_only_additions_that_can_be_left_out_are_compatible(old, new, is_kept):
    assert keeps(old, new) == is_kept


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("assign", [False, True])
def test_a_released_state_dict_loads_and_gives_the_released_output(kind, assign):
    stored = torch.load(RELEASED / "layers.pt")
    state, want = stored[kind]
    # With batch_invariant the CPU sums in FP64, so the bits do not depend on the machine.
    layer = Experts(2, 136, 8, top_k=2, batch_invariant=True, device="meta" if assign else "cpu", **LAYERS[kind])
    layer.load_state_dict(state, assign=assign)
    got = layer(*stored["batch"])
    # Version 0.1.0 rounded both GEMMs' sums to BF16 before it added biases or applied a Gate.
    assert want.any() and (error(got, want) < 0.015 if kind == "gated" else same_bits(got, want))
    saved = layer.state_dict()
    assert saved.keys() == state.keys() and all(same_bits(saved[key], state[key]) for key in state)
