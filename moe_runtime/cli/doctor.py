"""`moe-runtime doctor`."""

import json
import os
import platform
import time
from importlib import metadata, util
from typing import Annotated, Any

import torch
import torch.distributed as dist
import typer

from moe_kernels import backend
from moe_kernels.jit import cache
from moe_runtime.cli.options import Address
from moe_runtime.cli.progress import stages
from moe_runtime.version import __version__

_RANKS = "Also start this many ranks, check every transport on them, and time their links."


def _package(module: str) -> str:
    if util.find_spec(module) is None:
        return "not installed"
    names = metadata.packages_distributions().get(module, [])
    return metadata.version(names[0]) if names else "installed"


def _compiler() -> str:
    if reason := backend.compiler_unsupported_reason():
        return reason
    from moe_kernels.jit.compiler import nvrtc_version

    return "{}.{}".format(*nvrtc_version())


def _gpu(device: torch.device) -> str:
    if reason := backend.unsupported_reason(device):
        return f"the PyTorch reference, because {reason}"
    start = time.perf_counter()
    try:
        backend.kernels_for(device)
    except RuntimeError as error:
        return f"unusable: the CUDA kernels do not load: {error}"
    return f"CUDA kernels on {torch.cuda.get_device_name(device)}, loaded in {time.perf_counter() - start:.1f} s"


def _cache() -> str:
    folder = cache.folder().absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        return f"{folder} is not writable, so each process compiles anew; set MOE_RUNTIME_CACHE"
    return f"{folder}, {len(list(folder.glob('*.bin')))} entries"


def findings() -> dict[str, str]:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if gpus:
        ranks = f"{gpus} GPU{'s' * (gpus > 1)}, over NCCL" + ("" if dist.is_nccl_available() else ", which torch lacks")
    elif torch.version.cuda is None:
        ranks = "the CPU, over gloo, because this torch is built without CUDA"
    else:
        ranks = "the CPU, over gloo, because torch sees no GPU"
    return {
        "moe-runtime": __version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        **{module: _package(module) for module in ("transformers", "ray", "deep_gemm", "deep_ep")},
        "nvrtc": _compiler(),
        "kernel cache": _cache(),
        "ranks run on": ranks,
        "cpu": "the PyTorch reference, because the CUDA kernels need a Hopper GPU",
        **{f"cuda:{index}": _gpu(torch.device("cuda", index)) for index in range(gpus)},
    }


def _link(figures: dict[str, float]) -> str:
    return f"{figures['GB/s']:.3g} GB/s out of a rank; {figures['microseconds']:.0f} us for a small all-to-all"


def _cluster_lines(found: dict[str, Any]) -> list[str]:
    nodes = " + ".join(map(str, found["ranks on each node"]))
    rows = [
        ("ranks", f"{found['ranks']} on {' and '.join(found['devices'])}; by node, {nodes}"),
        *((name, _link(found[name])) for name in ("within a node", "between nodes") if found[name]),
        *((name, found[name]) for name in ("nvlink", "rdma")),
        *found["transports"].items(),
        *(("to fix", fix) for fix in found["fixes"] or ["nothing"]),
    ]
    return [f"{name:<20}{value}" for name, value in rows]


def doctor(
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    ranks: Annotated[int | None, typer.Option(min=2, help=_RANKS)] = None,
    address: Address = None,
) -> None:
    """Say what this machine will use, and why. With --ranks, also examine a cluster and name what to fix."""
    if address is not None and ranks is None:
        raise ValueError("--address is given without --ranks; say how many ranks to start there")
    found: dict[str, Any] = findings()
    lines = [f"{name:<14}{value}" for name, value in found.items()]
    if ranks is not None:
        from moe_runtime.doctor.examination import examine

        with stages() as report:
            found["cluster"] = examine(ranks, address, report)
        lines += ["", *_cluster_lines(found["cluster"])]
    print(json.dumps(found) if as_json else "\n".join(lines))
    if ranks is not None and found["cluster"]["fixes"]:
        raise typer.Exit(1)
