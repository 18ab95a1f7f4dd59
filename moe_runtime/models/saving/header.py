"""The start of a safetensors file. That library's own writer needs all of a file's tensors in memory at once."""

import json
from typing import Any


def header_bytes(fields: dict[str, Any]) -> bytes:
    """It is padded so that the tensors after it are aligned."""
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
