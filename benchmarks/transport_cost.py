"""What each transport adds to a layer in a group of only one rank: python benchmarks/transport_cost.py."""

import sys
import tempfile
from functools import partial

import torch
import torch.distributed as dist

from moe_runtime import Experts
from moe_runtime.bench.model_inputs import mild_routing
from moe_runtime.bench.timing import host_microseconds, microseconds
from moe_runtime.bench.trial import random_fp8
from moe_runtime.cluster.here import join_local_group

MODELS = {"deepseek-v3/ep8": (32, 7168, 2048), "qwen3-30b-a3b": (128, 2048, 768)}
TRANSPORTS = "local", "peer", "hierarchical", "collective"


def measure(model: str, device: torch.device) -> None:
    experts, hidden, width = MODELS[model]
    weights = [random_fp8((experts, *shape), device, weights=True) for shape in ((2 * width, hidden), (hidden, width))]
    options = {"group": dist.group.WORLD, "max_rows": 8192 * 8}
    layers = {name: Experts.from_local(*weights, dispatcher=name, **options) for name in TRANSPORTS}
    for tokens, layout in [(1, "masked"), (128, "masked"), (8192, "contiguous")]:
        batch = torch.randn(tokens, hidden, device=device).bfloat16(), *mild_routing(tokens, experts, device)
        names = TRANSPORTS if layout == "masked" else TRANSPORTS[:-1]  # the last does not capture
        calls = {name: partial(layers[name], *batch, layout) for name in names}
        times = microseconds(calls, device, graphs=True)
        cells = (f"{name} {times[name]:.0f} ({host_microseconds(call):.0f})" for name, call in calls.items())
        print(f"{model}, {tokens} tokens: {', '.join(cells)}", flush=True)


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("it times the CUDA kernels, and there is no GPU")
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        device = join_local_group(0, 1, f"{folder}/rendezvous", gpus=1)
        print("Microseconds on the device, and in brackets on the host for a warm eager call")
        for model in MODELS:
            measure(model, device)
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
