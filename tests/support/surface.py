"""Describes what programs can rely on, in the form of tests/released/surface.toml. To pin a release, add to that file:

PYTHONPATH=tests/support python -m surface
"""

import contextlib
import importlib
import inspect
import json
import re
import tempfile
from functools import partial
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
import typer

from moe_runtime import parallelize
from moe_runtime.bench import dispatch, runner
from moe_runtime.cli.app import app
from moe_runtime.cli.doctor import findings
from moe_runtime.generation import generate
from moe_runtime.serving import protocol
from moe_runtime.serving.app import make_app
from moe_runtime.serving.metrics import Metrics
from moe_runtime.serving.settings import ServerSettings
from tiny_models import tiny_model
from training_runs import train

PACKAGES = "moe_runtime", "moe_kernels", "moe_scheduling", "moe_dispatch", "moe_kernels.deep_gemm"
STORED = Path(__file__).parents[1] / "stored_run"
CPU = torch.device("cpu")


def parameters(function):
    """Its signature without annotations and private parameters."""
    found = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in found if p.name != "self" and not p.name.startswith("_")]
    return str(inspect.Signature(bare))


def _members(kind):
    """The methods with their parameters, and the other attributes."""
    own = [base for base in kind.__mro__ if base.__module__.startswith("moe_")]
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    names |= {name for base in own for name in re.findall(r"self\.(\w+)(?=[\w.,: ]* = )", inspect.getsource(base))}
    for name in sorted(name for name in names if not name.startswith("_") and name != "extra_repr"):
        member = getattr(kind, name, None)
        if inspect.isroutine(member) and callable(member):
            yield name, "abstract " * (name in getattr(kind, "__abstractmethods__", ())) + parameters(member)
        else:
            yield name, "read-only" if isinstance(member, property) and not member.fset else "attribute"


def python():
    found, seen = {}, {}
    for package in map(importlib.import_module, PACKAGES):
        for name in package.__all__:
            path, value = f"{package.__name__}.{name}", getattr(package, name)
            if not callable(value):
                found[path] = "attribute"
            elif not inspect.isclass(value):
                found[path] = parameters(value)
            elif issubclass(value, Exception):
                found[path] = f"a {value.__base__.__name__}"
            else:
                found[path] = "class" if name == "PendingCall" else parameters(value)  # only `start` makes one
            if inspect.isclass(value) and seen.setdefault(value, path) == path:
                found |= {f"{path}.{member}": form for member, form in _members(value)}
    return found


def commands():
    def forms(command):
        for parameter in command.params:
            name = parameter.opts[0] if parameter.param_type_name == "option" else parameter.name.upper()
            default = "" if parameter.default is None else f"={parameter.default}"
            yield name + ("!" if parameter.required else default)

    group = typer.main.get_command(app)
    found = {name: list(forms(command)) for name, command in {"": group, **group.commands}.items()}
    points = metadata.distribution("moe-runtime").entry_points
    return found | {"entry points": sorted(f"{point.group}:{point.name}" for point in points)}


def http():
    routes = make_app(mock.MagicMock(settings=ServerSettings("model"))).routes
    return {
        "routes": [f"{method}:{route.path}" for route in routes for method in route.methods],
        "completion fields": list(protocol.CompletionBody.model_fields),
        "chat fields": list(protocol.ChatBody.model_fields),
        "metrics": [metric.name for metric in Metrics().registry.collect()],
    }


def _keys(value, path):
    """Each object's keys, by the object's path."""
    if isinstance(value, list):
        for item in value[:1]:
            yield from _keys(item, f"{path}[]")
    elif isinstance(value, dict) and value:
        yield path, list(value)
        for key, item in value.items():
            yield from _keys(item, f"{path}.{key}")


def _quiet(*args):
    pass


@contextlib.contextmanager
def _one_rank_here(worker, *args):
    rank = worker(None, CPU)
    yield SimpleNamespace(stage=lambda _, method, args: [getattr(rank, method)(*args[0])])


def outputs():
    """What the commands print with --json and write, from one rank in this process."""
    found = {"doctor": findings()}
    with mock.patch.object(generate, "started_ranks", _one_rank_here):
        found["generate"] = generate.generate(str(STORED / "model"), ["Hi"], 1, 2, False, _quiet)
    with mock.patch.multiple(runner, _device=lambda: CPU, ceilings=lambda *_: {"bytes": 1e9, "flops": 1e9}):
        for suite in ("layer", "training"):
            case = runner.select_cases([suite], "")[0]
            found[f"bench {suite}"] = runner.run([case], _quiet)
    with tempfile.TemporaryDirectory() as folder:
        found["train"] = train(STORED / "model", STORED / "data.jsonl", run := Path(folder, "run"), 1)
        found |= {name: json.loads((run / name).read_text()) for name in ("run.json", "losses.jsonl")}
        with mock.patch.dict("os.environ", GLOO_SOCKET_IFNAME="lo"):
            dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", 1), rank=0, world_size=1)
        try:
            found["bench dispatch"] = dispatch.measure(dist.group.WORLD, CPU, ["collective"], "masked")
        finally:
            dist.destroy_process_group()
    return {path: keys for name, result in found.items() for path, keys in _keys(result, name)}


def state_dicts():
    """The keys of a model's first MoE block. Those of a layer are in layers.pt."""
    ways = {"serving": parallelize, "trainable": partial(parallelize, trainable=True)}
    keys = {name: way(tiny_model("qwen3_moe")).model.layers[0].mlp.state_dict() for name, way in ways.items()}
    return {name: list(found) for name, found in keys.items()}


SECTIONS = {section.__name__: section for section in (python, commands, http, outputs, state_dicts)}

if __name__ == "__main__":
    for title, section in SECTIONS.items():
        print(f"\n[{title}]")
        for name, value in section().items():
            print(json.dumps(name), "=", json.dumps(value))
