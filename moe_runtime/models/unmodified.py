"""Tells whether a module is as transformers made it, so that other code may stand in for it."""

from typing import Any

from torch import nn

_OWN_HOOKS = "transformers.utils.output_capturing"  # these only record, and work on our outputs too


def is_silu(activation: Any) -> bool:
    from transformers.activations import ACT2FN

    return activation is nn.functional.silu or type(activation) in (nn.SiLU, type(ACT2FN["silu"]))


def is_untouched(module: nn.Module) -> bool:
    """Whether calling it runs its class's `forward` and nothing else."""
    tables = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    hooks = [hook for table in tables for hook in table.values()]
    return "forward" not in vars(module) and all(getattr(hook, "__module__", None) == _OWN_HOOKS for hook in hooks)


def unmodified_class_name(module: Any) -> str | None:
    """The name of its class, if that and its `forward` come from one of transformers' model files."""
    kind = type(module)
    if not isinstance(module, nn.Module) or not kind.__module__.startswith("transformers.models."):
        return None
    return kind.__name__ if getattr(kind.forward, "__module__", None) == kind.__module__ else None
