"""The `sglang.srt.plugins` entry point. Every SGLang process runs it, so until it is asked for it imports little.

SGLang's FP8 layers refuse a runner whose name they do not know, and many of its defaults apply only to `auto`. So
our name resolves to `auto`, SGLang builds its own runners, and we give each that we can serve our fused function.
4-bit experts are taken earlier, before SGLang repacks them: see four_bit.py.
"""

import functools
import importlib
import logging
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from moe_runtime.stacks import switch

BACKEND = "moe_runtime"

log = logging.getLogger("moe_runtime")


def register() -> None:
    is_on = switch.is_on()
    with leaving_to_sglang("the experts"):
        _offer_backend()
    if is_on:
        with leaving_to_sglang("DeepGEMM's calls"):
            importlib.import_module(f"{__name__}.deep_gemm").install()


@functools.cache
def log_once(level: int, message: str) -> None:
    log.log(level, message)


@contextmanager
def leaving_to_sglang(work: str) -> Iterator[None]:
    """For code that looks for what it needs in SGLang, and changes nothing before it has found all of it."""
    try:
        yield
    except (ImportError, AttributeError) as lack:
        log_once(logging.WARNING, f"moe-runtime leaves {work} to this release of SGLang: {lack}")


def hook(target: str, kind: str, function: Callable[..., Any]) -> None:
    """Raises at once if SGLang lacks the target. Its registry would only log that, when it applies the hooks."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    pkgutil.resolve_name(target)
    HookRegistry.register(target, function, HookType[kind])


def _offer_backend() -> None:
    from sglang.srt.arg_groups.choices import add_moe_runner_backend_choices
    from sglang.srt.arg_groups.overrides import declare_resolution

    def resolve_to_auto(server_args: Any) -> None:
        """The record keeps what the user passed, and that is how the schedulers learn of it."""
        for field in "moe_runner_backend", "speculative_moe_runner_backend":
            if getattr(server_args, field, None) == BACKEND:
                declare_resolution(server_args, BACKEND, **{field: "auto"})

    hook("sglang.srt.arg_groups.pipeline.run_resolution_pipeline", "BEFORE", resolve_to_auto)
    hook("sglang.srt.arg_groups.pipeline.run_resolution_pipeline", "AFTER", _prefer_marlin)
    hook("sglang.srt.runtime_context.publish", "AFTER", _install_if_asked)
    add_moe_runner_backend_choices([BACKEND])


def _prefer_marlin(_: None, server_args: Any) -> None:
    """For MXFP4, `auto` may become a runner that has its own routing. Marlin's takes the ids that we take."""
    with leaving_to_sglang("the runner for MXFP4"):
        from sglang.srt.arg_groups.overrides import declare_resolution, model_config_of, resolved_view
        from sglang.srt.runtime_context import get_platform

        for field, is_draft in ("moe_runner_backend", False), ("speculative_moe_runner_backend", True):
            if request(server_args, is_draft) != BACKEND:
                continue
            runner = getattr(resolved_view(server_args), field)
            is_tritons = runner == "triton_kernel" and model_config_of(server_args).quantization == "mxfp4"
            if (runner == "flashinfer_mxfp4" or is_tritons) and get_platform().is_sm90:
                declare_resolution(server_args, BACKEND, **{field: "marlin"})


def request(server_args: Any, is_draft: bool) -> str | None:
    """What asks for our experts in the target or the draft model: `BACKEND`, the variable, or nothing."""
    named = (is_draft and server_args.speculative_moe_runner_backend) or server_args.moe_runner_backend
    if named == BACKEND:
        return BACKEND
    return switch.VARIABLE if named == "auto" and switch.is_on() else None


def _install_if_asked(context: Any, server_args: Any, *, role: str, **_: Any) -> None:
    if role == "scheduler" and (request(server_args, False) or request(server_args, True)):
        with leaving_to_sglang("the experts"):
            importlib.import_module(f"{__name__}.selection").install()
