"""`torch.library` operators whose eager calls skip the dispatcher, which costs as much as several launches."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter


def _is_watched(arguments: tuple[Any, ...]) -> bool:
    """Whether the compiler, a dispatch mode or a tensor subclass has to see the call."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return True
    return any(type(item) not in (Tensor, Parameter) and isinstance(item, Tensor) for item in arguments)


def only_needed(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    """What a `backward` returns, given a gradient for each argument."""
    return tuple(value if needed else None for value, needed in zip(gradients, ctx.needs_input_grad, strict=True))


def define(
    name: str,
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    autograd: tuple[Callable[..., Any], Callable[..., Any]] | None = None,
    tags: Sequence[torch.Tag] = (),
) -> Callable[..., Any]:
    """Registers `moe_runtime::name`, which changes no argument, and returns a function that calls it.

    `autograd` is the `setup_context` and the `backward` that `register_autograd` takes. Without it, a backward pass
    through the operator raises.
    """
    operator = torch.library.custom_op(f"moe_runtime::{name}", run, mutates_args=(), schema=schema, tags=tags)
    operator.register_fake(fake)
    tracked: Callable[..., Any] = operator
    if autograd:
        save, differentiate = autograd
        operator.register_autograd(differentiate, setup_context=save)

        def forward(ctx: Any, *arguments: Any) -> Any:
            save(ctx, arguments, output := run(*arguments))
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(differentiate)}
        function: Any = type(name, (torch.autograd.Function,), methods)
        tracked = function.apply

    def call(*arguments: Any) -> Any:
        if _is_watched(arguments):
            return operator(*arguments)
        return (tracked if torch.is_grad_enabled() else run)(*arguments)

    return call
