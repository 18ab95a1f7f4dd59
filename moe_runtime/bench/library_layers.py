"""The block-FP8 layer by libraries that have it as one call: HPC-Ops and FlashInfer, where they are installed.

Each is first imported in a call, so a failure there is reported as that baseline's.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from moe_kernels.formats import BLOCK, FP8, Quantized
from moe_runtime.bench.timing import Calls


def hpc_ops(x: Tensor, ids: Tensor, router_weights: Tensor, gate_up: Quantized, down: Quantized) -> Calls:
    """It takes FP8 tokens, so one Triton kernel comes first. Its weights' scales come in rows of whole fours."""
    tokens, hidden = x.shape
    weights = [part for values, scales in (gate_up, down) for part in (values, pad(scales, (0, -scales.shape[2] % 4)))]

    def run() -> Tensor:
        import hpc

        from moe_runtime.bench.triton_steps import quantize

        rows = torch.empty_like(x, dtype=FP8), torch.empty(tokens, hidden // BLOCK, device=x.device)
        quantize[tokens, hidden // 1024](x, *rows, hidden, num_warps=2)
        return hpc.fuse_moe_blockwise(*rows, *weights, ids, router_weights, 0, len(down[0]))

    return {"HPC-Ops": run}


def up_first(gate_up: Quantized) -> Quantized:
    values, scales = (part.roll(part.shape[1] // 2, 1) for part in (gate_up[0].view(torch.uint8), gate_up[1]))
    return values.view(FP8), scales


def flashinfer(x: Tensor, ids: Tensor, router_weights: Tensor, gate_up: Quantized, down: Quantized) -> Calls:
    """The experts that vLLM calls `flashinfer_cutlass`. With block scales they pick their GEMMs' tiles by a rule."""
    values, scales = zip(up_first(gate_up), down, strict=True)

    def run(pdl: bool) -> Tensor:
        from flashinfer.fused_moe import cutlass_fused_moe

        out = torch.empty_like(x)
        options = {"output": out, "use_deepseek_fp8_block_scale": True, "enable_pdl": pdl}
        cutlass_fused_moe(x, ids, router_weights, *values, x.dtype, list(scales), **options)
        return out

    return {"FlashInfer/plain": partial(run, False), "FlashInfer/PDL": partial(run, True)}
