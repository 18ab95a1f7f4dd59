"""Ways to call a layer: for gradients, in steps, in a CUDA graph, over garbage, and so that it raises."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from moe_runtime.layer.experts import Experts
from moe_scheduling.workspace import Workspace, lease


def leaves(*tensors: Tensor) -> list[Tensor]:
    return [tensor.detach().requires_grad_() for tensor in tensors]


def gradients(layer: Experts, *batch: Tensor, call: Any = None, **options: Any) -> list[Tensor]:
    """The output, then the gradients of x, the router weights and the layer's parameters.

    `batch` is x, the ids, the router weights and the output's gradient.
    """
    x, ids, weights, grad_output = batch
    x, weights = leaves(x, weights)
    out = (layer if call is None else call)(x, ids, weights, **options)
    return [out.detach(), *torch.autograd.grad(out, [x, weights, *layer.parameters()], grad_output)]


def in_steps(layer: Experts, *args: Any) -> Tensor:
    return layer.start(*args).finish()


def capture(run: Callable[[], Any], pool: Any = None) -> tuple[torch.cuda.CUDAGraph, Any]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        out = run()
    return graph, out


def poison(workspace: Workspace, device: torch.device) -> None:
    """Fills the workspace with bytes that are NaN as FP8, BF16 and FP32, and -1 as an index."""
    with lease(workspace, device) as arena:
        arena.block.fill_(255)


@contextmanager
def raises(kinds: type[Exception] | tuple[type[Exception], ...], text: str) -> Iterator[None]:
    """Fails unless the block raises one of these, with `text` in its message."""
    try:
        yield
    except kinds as error:
        if text not in str(error):
            raise AssertionError(f"the error says {str(error)!r}; it should say {text!r}") from error
    else:
        raise AssertionError(f"nothing was raised; an error should say {text!r}")
