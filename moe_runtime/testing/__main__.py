"""Runs the conformance suite on the ranks that torchrun has started."""

import argparse
import os

import torch
import torch.distributed as dist

from moe_runtime.testing.conformance import conform


def main() -> None:
    parser = argparse.ArgumentParser(prog="torchrun OPTIONS -m moe_runtime.testing", description=__doc__)
    parser.add_argument("dispatcher", help="a transport's name, such as peer")
    dispatcher = parser.parse_args().dispatcher
    if "RANK" not in os.environ:
        parser.error("RANK is not set; start the ranks with torchrun")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    assert dist.group.WORLD is not None
    conform(dist.group.WORLD, device, dispatcher)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
