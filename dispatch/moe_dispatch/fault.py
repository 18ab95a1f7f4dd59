"""What a kernel tells the host without making it wait."""

import torch


class Fault:
    """A word of host memory that a kernel can write. Reading it waits for nothing."""

    def __init__(self, device: torch.device) -> None:
        self.word = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
        self._view = self.word.numpy()

    def __bool__(self) -> bool:
        return bool(self._view[0])

    def take(self) -> int:
        """The value, once; else 0."""
        if value := int(self._view[0]):
            self._view[0] = 0
        return value


def bad_id_error(value: int, experts: int) -> ValueError:
    return ValueError(f"expert_ids held {value}; each id must be -1 or from 0 to {experts - 1}")
