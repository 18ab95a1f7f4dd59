"""The shape of the source: which folder may import which, and how far a call travels."""

import ast
import inspect
import sys
from pathlib import Path

import pytest
import torch

import moe_dispatch
import moe_kernels
import moe_runtime
import moe_scheduling
from helpers import float_weights, tokens
from moe_runtime import Experts

# A part imports only those before it.
ORDER = ["moe_kernels", "moe_scheduling", "moe_dispatch"] + [
    f"moe_runtime.{name}"
    for name in (
        *("version", "mlp", "layer", "models", "loading", "stacks", "parallel", "cluster", "testing"),
        *("generation", "serving", "training", "bench", "doctor", "cli", "__main__"),
    )
]
ROOTS = {
    package.__name__: Path(package.__file__).parent
    for package in (moe_kernels, moe_scheduling, moe_dispatch, moe_runtime)
}
MODULES = {
    path: ".".join((name, *path.relative_to(root).with_suffix("").parts)).removesuffix(".__init__")
    for name, root in ROOTS.items()
    for path in root.rglob("*.py")
}


def level(module):
    """None for what is not ours. A name of `moe_runtime` itself counts where it is defined."""
    package, _, name = module.partition(".")
    if package == "moe_runtime":
        module = "moe_runtime.version" if name == "__version__" else moe_runtime._HOMES.get(name, module)
    return next((index for index, part in enumerate(ORDER) if f"{module}.".startswith(f"{part}.")), None)


def imports_of(path):
    """All of them, those inside functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_import_runs_against_the_order():
    modules = {path: module for path, module in MODULES.items() if module != "moe_runtime"}
    assert not [module for module in modules.values() if level(module) is None], "add these to ORDER"
    against = [
        f"{module} imports {name}"
        for path, module in modules.items()
        for name in imports_of(path)
        if (level(name) or 0) > level(module)
    ]
    assert not against


@pytest.mark.parametrize(
    "package, foreign",
    [
        ("moe_kernels", ["torch.distributed"]),
        ("moe_scheduling", ["torch.distributed", "torch.autograd", "moe_kernels.launch_cache", "moe_kernels.backend"]),
        ("moe_dispatch", ["moe_kernels.tiles", "moe_kernels.gemm", "moe_kernels.activations", "torch.autograd"]),
    ],
)
def test_each_package_keeps_to_its_job(package, foreign):
    paths = [path for path, module in MODULES.items() if module.startswith(package)]
    assert paths and not [
        (path, name) for path in paths for name in imports_of(path) if name.startswith(tuple(foreign))
    ]


def test_no_operator_names_two_arguments_alike():
    """torch takes such a schema, and only Inductor fails on it, which the tests run only on a GPU."""
    assert moe_runtime.fused_experts and Experts  # their modules define the operators
    schemas = [schema for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("moe_runtime::")]
    assert len(schemas) > 8
    for schema in schemas:
        assert len({argument.name for argument in schema.arguments}) == len(schema.arguments), schema


def test_the_runtime_has_few_loose_files():
    assert len([path for path in ROOTS["moe_runtime"].iterdir() if path.is_file()]) <= 6


def frames_of(call):
    """Each of our functions that it runs, with the nearest of ours that called it."""
    files, found = {str(path): module for path, module in MODULES.items()}, []

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename in files:
            caller = frame.f_back
            while caller and caller.f_code.co_filename not in files:
                caller = caller.f_back
            found.append((files[frame.f_code.co_filename], frame.f_code, caller and files[caller.f_code.co_filename]))

    sys.setprofile(note)
    try:
        call()
    finally:
        sys.setprofile(None)
    return found


@pytest.mark.parametrize("trainable, most_files", [(False, 8), (True, 11)])
def test_a_call_on_one_rank_goes_down_through_few_files(trainable, most_files):
    layer, batch = Experts.from_weights(*float_weights(4, 128, 128), trainable=trainable), tokens(5, 128, 4, 2)
    layer(*batch)
    frames = [frame for frame in frames_of(lambda: layer(*batch)) if ".reference." not in frame[0]]
    assert len(modules := {module for module, _, _ in frames}) <= most_files, sorted(modules)
    # `moe_kernels.operators` stands in for torch's dispatcher, which calls the function that was registered with it.
    upward = {(caller, module) for module, _, caller in frames if caller and level(module) > level(caller)}
    assert upward <= {("moe_kernels.operators", "moe_runtime.layer.operators")}
    generators = {code.co_name for _, code, _ in frames if code.co_flags & inspect.CO_GENERATOR}
    assert generators <= {"<genexpr>", "_lease", "temporaries"}  # the last two are context managers
