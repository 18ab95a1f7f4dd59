"""The `vllm.general_plugins` entry point. Every vLLM process runs it, so until it is asked for it imports little."""

import functools
import importlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from moe_runtime.stacks import switch

BACKEND = "moe_runtime"

log = logging.getLogger("vllm.moe_runtime")  # under vLLM's own, for its handler and level


def register() -> None:
    is_on = switch.is_on()
    _offer_experts()
    with leaving_to_vllm("4-bit experts"):
        _watch_layers()
    if not is_on:
        return
    from vllm import envs

    # vLLM copies its variables to Ray workers, and keys its compiled graphs by them. Ours changes the graphs.
    envs.environment_variables[switch.VARIABLE] = switch.is_on
    for module, work in ("deep_gemm", "DeepGEMM's calls"), ("linear", "the linear layers"):
        with leaving_to_vllm(work):
            importlib.import_module(f"{__name__}.{module}").install()


@functools.cache
def log_once(level: int, message: str) -> None:
    log.log(level, message)


@contextmanager
def leaving_to_vllm(work: str) -> Iterator[None]:
    """For code that looks for what it needs in vLLM, and changes nothing before it has found all of it."""
    try:
        yield
    except (ImportError, AttributeError) as lack:
        log_once(logging.WARNING, f"moe-runtime leaves {work} to this release of vLLM: {lack}")


@functools.cache
def _offer_experts() -> None:
    from vllm.platforms import current_platform

    platform = type(current_platform)
    if hasattr(platform, "get_moe_backends"):
        theirs = platform.get_moe_backends
        platform.get_moe_backends = staticmethod(lambda: theirs() | _our_backends())
    elif switch.is_on():
        log.warning("moe-runtime leaves the choice of experts to this release of vLLM: it takes no further backends")


@functools.cache
def _watch_layers() -> None:
    """Only FP8 layers ask for further backends. For 4 bits we replace the layer, which vLLM allows by class name.

    Models have classes of their own, and the flag is not known yet, so each is registered when it is first built.
    """
    from vllm.model_executor.custom_op import PluggableLayer

    theirs = PluggableLayer.__new__

    def new(cls: Any, *args: Any, **options: Any) -> Any:
        if getattr(cls, "name", None) == "routed_experts" and _is_asked_for():
            with leaving_to_vllm("4-bit experts"):
                importlib.import_module(f"{__name__}.four_bit").plug_into(cls)
        return theirs(cls, *args, **options)

    PluggableLayer.__new__ = staticmethod(new)


def _is_asked_for() -> bool:
    from vllm.config import get_current_vllm_config_or_none

    config = get_current_vllm_config_or_none()  # None while vLLM checks its arguments
    choosers = () if config is None else (config.kernel_config, config.speculative_config)
    return config is None or switch.is_on() or any(chooser and chooser.moe_backend == BACKEND for chooser in choosers)


def _our_backends() -> dict[str, Any]:
    """`auto` tries every backend that is offered, so an engine that has not asked for ours does not see it."""
    if _is_asked_for():
        with leaving_to_vllm("the experts"):
            from moe_runtime.stacks.vllm.experts import MoeRuntimeExperts

            return {BACKEND: MoeRuntimeExperts}
    return {}
