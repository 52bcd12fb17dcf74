"""torchvision's compiled operators need CUDA, and its import fails unless two are declared. Images use none."""

import torch

for name in ("nms", "qnms"):
    torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
