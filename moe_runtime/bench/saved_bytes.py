"""The memory that a layer saves between its forward and its backward pass."""

import gc
from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def _allocated(device: torch.device) -> int:
    return torch.cuda.memory_stats(device)["requested_bytes.all.current"] if device.type == "cuda" else 0


def saved_bytes(layer: Callable[..., Tensor], inputs: Sequence[Tensor], experts: int) -> dict[str, int | None]:
    """Measures one call of a warm layer. It gets copies of `inputs`, so that an input counts if it is saved.

    Returns:
        activations: The distinct storages that autograd saves, without the weights: [experts, ., .] or [., ., experts],
            in any format.
        allocator: On a GPU, all that the call leaves allocated beside its result. It also sees tensors that bypass
            autograd's hooks, and copies of the weights that the call makes.
    """
    device, storages = inputs[0].device, {}

    def pack(tensor: Tensor) -> Tensor:
        if tensor.dim() != 3 or experts not in (tensor.shape[0], tensor.shape[2]):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    gc.collect()
    before = _allocated(device)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        out = layer(*(tensor.clone() for tensor in inputs))
    left = _allocated(device) - before - out.untyped_storage().nbytes()
    return {"activations": sum(storages.values()), "allocator": left if device.type == "cuda" else None}
