"""The layer by vLLM's Triton experts, where vLLM is installed."""

import json
from collections.abc import Callable
from functools import partial
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from torch import Tensor

from moe_kernels.formats import BLOCK, Quantized


def _run(inputs: tuple[Tensor, ...], gate_up: Quantized, down: Quantized, tiles: dict[str, Any] | None) -> Tensor:
    from vllm.model_executor.layers.fused_moe import override_config
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    x, ids, router_weights = inputs
    recipe = fp8_w8a8_moe_quant_config(gate_up[1], down[1], block_shape=[BLOCK, BLOCK])
    with override_config(tiles):
        return fused_experts(x, gate_up[0], down[0], router_weights, ids, quant_config=recipe)


def layer(
    x: Tensor, ids: Tensor, router_weights: Tensor, gate_up: Quantized, down: Quantized
) -> dict[str, Callable[[], Tensor]]:
    """With the tiles that vLLM picks, and with those that it has tuned for this shape on the H100 or the H200."""
    run, (experts, _, intermediate) = partial(_run, (x, ids, router_weights), gate_up, down), down[0].shape
    calls: dict[str, Callable[[], Tensor]] = {"vLLM Triton/default": partial(run, None)}
    folder = Path(str(distribution("vllm").locate_file("vllm/model_executor/layers/fused_moe/configs")))
    pattern = f"E={experts},N={intermediate},device_name=NVIDIA_H[12]00*,dtype=fp8_w8a8,block_shape=?{BLOCK}*"
    for file in sorted(folder.glob(pattern)):
        tuned = {int(tokens): tiles for tokens, tiles in json.loads(file.read_text()).items() if tokens.isdigit()}
        card = file.name.partition("NVIDIA_")[2][:4]
        calls[f"vLLM Triton/{card}"] = partial(run, tuned[min(tuned, key=lambda tokens: abs(tokens - len(x)))])
    return calls
