"""The `moe-runtime` command."""

import sys

from moe_runtime.cluster.interrupts import exit_on_signals


def main() -> None:
    exit_on_signals()
    try:
        from moe_runtime.cli.app import run

        run()
    except ModuleNotFoundError as error:
        sys.exit(f"error: this needs the package {error.name}; install moe-runtime with its cli extra")


if __name__ == "__main__":
    main()
