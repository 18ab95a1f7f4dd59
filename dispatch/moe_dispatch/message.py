"""What travels for one token and destination rank: its FP8 values, its routing and its scales, in one row of bytes."""

import torch
from torch import Tensor

from moe_kernels.formats import FP8, ROW_ALIGNMENT, blocks, round_up
from moe_scheduling.config import LayerConfig


def _offsets(config: LayerConfig) -> tuple[int, int, int]:
    routing = round_up(config.hidden, ROW_ALIGNMENT)
    scales = routing + round_up(8 * config.slots, ROW_ALIGNMENT)
    return routing, scales, round_up(scales + 4 * blocks(config.hidden), ROW_ALIGNMENT)


def message_bytes(config: LayerConfig) -> int:
    return _offsets(config)[2]


class Messages:
    """Views of the fields of a uint8 buffer [messages, message_bytes]."""

    def __init__(self, buffer: Tensor, config: LayerConfig) -> None:
        routing, scales, _ = _offsets(config)
        self.buffer = buffer
        self.rows = (
            buffer[:, : config.hidden].view(FP8),
            buffer[:, scales : scales + 4 * blocks(config.hidden)].view(torch.float32),
        )
        self.routing = buffer[:, routing:scales]
        self.ids = self.routing[:, : 4 * config.slots].view(torch.int32)
        self.weights = self.routing[:, 4 * config.slots : 8 * config.slots].view(torch.float32)


def pack_routing(ids: Tensor, weights: Tensor, config: LayerConfig) -> Tensor:
    """The `routing` field for each token. Slots that the caller did not use get the id -1."""
    routing, scales, _ = _offsets(config)
    words = torch.full((len(ids), (scales - routing) // 4), -1, dtype=torch.int32, device=ids.device)
    slots = ids.shape[1]
    words[:, :slots] = ids
    words.view(torch.float32)[:, config.slots : config.slots + slots] = weights
    return words.view(torch.uint8)
