"""SGLang's layers import torchvision, whose wheel describes two operators that it cannot load beside a CPU torch."""

import torch

if torch.version.cuda is None:
    for name in "nms", "qnms":
        torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
