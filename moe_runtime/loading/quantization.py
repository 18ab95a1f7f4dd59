"""What a `quantization_config` says that the stored tensors do not show, and the formats that are refused."""

from typing import Any, NamedTuple, NoReturn

from moe_kernels.formats import BLOCK

MX_BLOCK = 1, 32
_COMPRESSED_FORMATS = (
    *("float-quantized", "mxfp8-quantized", "mixed-precision"),
    *("pack-quantized", "mxfp4-pack-quantized", "nvfp4-pack-quantized"),
)
_MODELOPT_FORMATS = (
    *("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MXFP8", "MIXED_PRECISION"),
    *("NVFP4", "W4A16_NVFP4", "MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"),
)


class Quantization(NamedTuple):
    method: str | None = None
    block: tuple[int, int] = (BLOCK, BLOCK)  # that one FP8 scale covers
    groups: tuple[int, ...] = ()  # INT4's group sizes. A row's last group may be short, so shapes do not tell
    symmetric: bool | None = None  # whether every INT4 zero point is 8; None if that differs or is not said
    # GPTQ's first format stores zero points less one. AutoGPTQ subtracts 1 from each "nibble", and GPTQModel
    # subtracts 0x11111111 from each "word", so that a zero point of 0 borrows from the next.
    lowered_zeros: str | None = None


def _refuse(what: str, allowed: str) -> NoReturn:
    raise ValueError(f"the checkpoint is quantised with {what}; {allowed}")


def _block(*sizes: Any) -> tuple[int, int]:
    match next(filter(None, sizes), (BLOCK, BLOCK)):
        case (int(rows), int(columns)) if min(rows, columns) > 0:
            return rows, columns
        case size:
            raise ValueError(f"config.json gives the scales' block as {size!r}; it must be two positive integers")


def _dicts(mapping: Any) -> list[dict[str, Any]]:
    return [value for value in mapping.values() if isinstance(value, dict)] if isinstance(mapping, dict) else []


def _int4(method: str, schemes: list[dict[str, Any]], bits: str, symmetric: str) -> Quantization:
    """`bits` and `symmetric` are the keys under which each of the schemes has these."""
    for scheme in schemes:
        if scheme.get(bits, 4) != 4:
            _refuse(f"{method} in {scheme[bits]} bits", "integer weights must have 4 bits")
    sizes = {size for scheme in schemes if isinstance(size := scheme.get("group_size"), int) and size > 0}
    said = [scheme.get(symmetric) for scheme in schemes]
    agreed = next((answer for answer in (True, False) if said and all(each is answer for each in said)), None)
    return Quantization(method, groups=tuple(sorted(sizes)), symmetric=agreed)


def _compressed_tensors(fields: dict[str, Any]) -> Quantization:
    # A group may quantise only activations, or be the list of targets of a scheme that it names.
    groups = [group for group in _dicts(fields.get("config_groups")) if isinstance(group.get("weights"), dict)]
    for form in (each.get("format") for each in (fields, *groups)):
        if form is not None and form not in _COMPRESSED_FORMATS:
            _refuse(f"compressed-tensors ({form})", f"its format must be one of {', '.join(_COMPRESSED_FORMATS)}")
    for scheme in _dicts((fields.get("transform_config") or {}).get("config_groups")):
        if any(not str(step.get("location")).startswith("weight") for step in scheme.get("apply") or []):
            _refuse("compressed-tensors and a transform_config", "transforms must be folded into the weights")
    schemes = [group["weights"] for group in groups]
    if any(scheme.get("actorder") in ("group", "dynamic", True) for scheme in schemes):
        _refuse("compressed-tensors and reordered columns (actorder)", "a group's columns must be adjacent")
    integers = [scheme for scheme in schemes if scheme.get("type") == "int"]
    block = _block(fields.get("weight_block_size"), *(scheme.get("block_structure") for scheme in schemes))
    return _int4("compressed-tensors", integers, "num_bits", "symmetric")._replace(block=block)


def _layout(fields: dict[str, Any], *keys: str) -> str | None:
    return next((str(fields[key]).lower() for key in keys if fields.get(key)), None)


def _gptq(fields: dict[str, Any]) -> Quantization:
    layout = "marlin" if fields.get("is_marlin_format") else _layout(fields, "checkpoint_format", "format") or "gptq"
    if layout not in ("gptq", "gptq_v2"):
        _refuse(f"gptq ({layout})", "its checkpoint_format must be gptq or gptq_v2")
    if fields.get("rotation"):
        _refuse("gptq and a rotation", "activations are not rotated here")
    schemes = [fields, *(fields | changes for changes in _dicts(fields.get("dynamic")))]
    if any(s.get("desc_act") and not s.get("static_groups") and s.get("group_size") != -1 for s in schemes):
        _refuse("gptq and reordered columns (desc_act)", "a group's columns must be adjacent")
    lowered = "word" if "gptqmodel" in str(fields.get("meta")).lower() else "nibble"
    return _int4("gptq", schemes, "bits", "sym")._replace(lowered_zeros=lowered if layout == "gptq" else None)


def _awq(fields: dict[str, Any]) -> Quantization:
    layout = _layout(fields, "version", "checkpoint_format", "format") or "gemm"
    if layout != "gemm" or fields.get("backend") == "llm-awq":
        _refuse(f"awq ({'llm-awq' if layout == 'gemm' else layout})", "its version must be AutoAWQ's gemm")
    schemes = [fields, *(fields | changes for changes in _dicts(fields.get("dynamic")))]
    return _int4("awq", schemes, "bits", "sym")._replace(symmetric=None)


def _modelopt(fields: dict[str, Any]) -> Quantization:
    for scheme in (fields, *_dicts(fields.get("quantized_layers"))):
        if (form := scheme.get("quant_algo")) is not None and form not in _MODELOPT_FORMATS:
            _refuse(f"modelopt ({form})", f"its quant_algo must be one of {', '.join(_MODELOPT_FORMATS)}")
    return Quantization("modelopt")


def _plain(fields: dict[str, Any]) -> Quantization:
    default = MX_BLOCK if (method := fields["quant_method"]) == "mxfp8" else None
    return Quantization(method, _block(fields.get("weight_block_size"), default))


_METHODS = dict.fromkeys(("fp8", "fbgemm_fp8", "mxfp8", "mxfp4"), _plain) | {
    "compressed-tensors": _compressed_tensors,
    "gptq": _gptq,
    "awq": _awq,
    "modelopt": _modelopt,
}


def quantization_of(fields: dict[str, Any] | None) -> Quantization:
    """`fields` are a `quantization_config`. Raises for a format that is not read."""
    if not fields:
        return Quantization()
    method = str(fields.get("quant_method", "modelopt" if "quant_algo" in fields else None))
    if method not in _METHODS:
        _refuse(method, f"its quant_method must be one of {', '.join(_METHODS)}")
    return _METHODS[method](fields)
