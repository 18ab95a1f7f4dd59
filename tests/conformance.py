"""The conformance suite's former address. It is `moe_runtime.testing`."""

from moe_runtime.testing import conform
from moe_runtime.testing.__main__ import main

__all__ = ["conform"]

if __name__ == "__main__":
    main()
