"""The variable that turns the servers' plugins on. Every server loads this, so it imports nothing heavy."""

import os

VARIABLE = "MOE_RUNTIME_KERNELS"


def is_on() -> bool:
    value = os.environ.get(VARIABLE, "")
    if value not in ("", "0", "1"):
        raise ValueError(f"{VARIABLE} is {value!r}; it must be 0 or 1")
    return value == "1"
