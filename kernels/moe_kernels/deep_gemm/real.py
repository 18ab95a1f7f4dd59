"""The real DeepGEMM, where one is installed. It is imported only when something needs it."""

import functools
import importlib
import importlib.util
import inspect
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar, cast

NAME = "deep_gemm"
_ALIAS = "_real_deep_gemm"  # its name once ours has taken the real one

_lock = threading.RLock()
_module: ModuleType | None = None
_displaced: list[ModuleSpec | None] = []  # after `displace`, where the real one lies
_settings: dict[str, Any] = {}  # the last argument of each setter


Function = TypeVar("Function", bound=Callable[..., Any])


class Unsupported(Exception):
    """Arguments that our kernels cannot take. Nothing has been written."""


def displace() -> list[str]:
    """Records what `import deep_gemm` resolves to, before that changes. Returns its folders."""
    global _module
    with _lock:
        _module = _module or sys.modules.get(NAME)
        _displaced.append(spec := importlib.util.find_spec(NAME))
        return list(spec.submodule_search_locations or ()) if spec else []


def _import() -> ModuleType:
    if not _displaced:
        return importlib.import_module(NAME)
    found = _displaced[0]
    spec = found and found.origin and importlib.util.spec_from_file_location(_ALIAS, found.origin)
    if not spec or not spec.loader:
        raise ModuleNotFoundError(f"No module named {NAME!r}")
    module = sys.modules[_ALIAS] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[_ALIAS]
        raise
    return module


def _apply_settings(module: ModuleType) -> None:
    while _settings:
        setter, value = _settings.popitem()
        if hasattr(module, setter):
            getattr(module, setter)(value)


def share_setting(setter: str, value: Any) -> None:
    """Passes a setting on, now or before the first call that the real one gets."""
    with _lock:
        _settings[setter] = value
        if _module:
            _apply_settings(_module)


def attribute(path: str) -> Any:
    """The real one's object at a dotted path."""
    global _module
    if path.endswith("__"):  # tools probe modules for these
        raise AttributeError(path)
    with _lock:
        try:
            _module = _module or _import()
        except Exception as error:
            cause = f"no real DeepGEMM can be imported to supply it ({error})"
            raise AttributeError(f"moe_kernels.deep_gemm lacks {path}, and {cause}") from error
        _apply_settings(_module)
    return functools.reduce(getattr, path.split("."), _module)


def forward(name: str, unsupported: str, *args: Any, **options: Any) -> Any:
    """Calls the real one's function, for arguments that ours cannot take."""
    try:
        function = attribute(name)
    except AttributeError as error:
        raise NotImplementedError(
            f"{name} got {unsupported}, which only a real DeepGEMM can take, and none has it"
        ) from error
    return function(*args, **options)


def forwarding(ours: Function, otherwise: Callable[..., Any] = forward) -> Function:
    """A call for which `ours` raises `Unsupported` goes to the real one as it came: releases differ in arguments.

    So does a call with a keyword that `ours` does not know, which a later release may have added.
    """
    known = set(inspect.signature(ours).parameters)

    @functools.wraps(ours)
    def checked(*args: Any, **options: Any) -> Any:
        if not known.issuperset(options):
            raise Unsupported(f"the argument {min(options.keys() - known)}")
        return ours(*args, **options)

    @functools.wraps(checked)
    def call(*args: Any, **options: Any) -> Any:
        try:
            return checked(*args, **options)
        except Unsupported as error:
            unsupported = str(error)
        return otherwise(ours.__name__, unsupported, *args, **options)

    return cast(Function, call)


def own(function: Callable[..., Any]) -> Callable[..., Any]:
    """One of our functions, without its forwarding."""
    return getattr(function, "__wrapped__", function)
