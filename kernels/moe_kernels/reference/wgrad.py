"""Weight gradients, group by group. This reads the sizes on the host."""

import torch
from torch import Tensor

from moe_kernels.formats import BLOCK, ROW_ALIGNMENT, Quantized, blocks, round_up
from moe_kernels.reference.quantization import decode


def _group(operand: Quantized, start: int, pitch: int, size: int, first_block: int) -> Tensor:
    values, scales = operand
    rows = len(scales)
    if values.dim() == 3:
        values, start = values[first_block : first_block + blocks(size)].transpose(0, 1).flatten(1), 0
    matrix = values[:, start:] if values.dim() == 2 else values[start * rows : (start + pitch) * rows].view(rows, pitch)
    return decode((matrix[:, :size], scales[:, first_block : first_block + blocks(size)]))


@torch.no_grad()
def weight_gradient(
    a: Quantized, b: Quantized, sizes: Tensor | None, out: Tensor, accumulate: bool, max_sms: int | None = None
) -> None:
    """See `moe_kernels.grouped_weight_gradient`; without `sizes` there is one group. No tensor is empty.

    The values may also come by K blocks, as [K blocks, rows, 128]. Then each size is a multiple of 128.
    """
    depth, flat = a[0].numel() // len(a[1]), a[0].dim() == 1
    start = first_block = 0
    product = out.new_empty(out.shape[-2:], dtype=torch.float32)
    for target, wanted in [(out, depth)] if sizes is None else zip(out, sizes.tolist(), strict=True):
        size = max(min(wanted, depth - start, (a[1].shape[1] - first_block) * BLOCK), 0)
        pitch = round_up(size, ROW_ALIGNMENT if flat else BLOCK)
        left, right = (_group(operand, start, pitch, size, first_block) for operand in (a, b))
        torch.mm(left, right.T, out=product)  # autocast spares `out=`
        if not accumulate:
            target.copy_(product)
        elif size:
            target.add_(product)
        start, first_block = start + pitch, first_block + blocks(size)
