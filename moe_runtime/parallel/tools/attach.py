"""The one call that accelerate and `Trainer` need, as they have no hooks for clipping or for a rank's own state."""

from typing import Any, TypeVar

Tool = TypeVar("Tool")


def attach(tool: Tool) -> Tool:
    """Lets a `transformers.Trainer` or an `Accelerator` train a model whose experts are spread over the ranks.

    Every rank calls it, before `train` or `prepare`. It changes only this object, and returns it. Models without
    such experts are treated as before.
    """
    from accelerate import Accelerator

    from moe_runtime.parallel.tools.accelerator import attach_accelerator
    from moe_runtime.parallel.tools.trainer import attach_trainer

    given: Any = tool
    if isinstance(given, Accelerator):
        attach_accelerator(given)
    elif any(kind.__module__ == "transformers.trainer" for kind in type(given).__mro__):
        attach_trainer(given)
    else:
        raise TypeError(f"tool has type {type(tool).__name__}; it must be a transformers.Trainer or an Accelerator")
    return tool
