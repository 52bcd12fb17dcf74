"""Compiled operators that torchvision and SGLang's vision models name as they are imported. None can be run."""

import torch

NAMES = (
    "torchvision::nms", "torchvision::qnms",
    "sgl_kernel::fused_sigmoid_mul_cpu", "sgl_kernel::fused_qkvzba_split_reshape_cat_contiguous_cpu",
    "sgl_kernel::fused_qk_gemma_rmsnorm_cpu", "sgl_kernel::fused_qk_gemma_rmsnorm_with_gate_cpu",
)  # fmt: skip
for name in NAMES:
    torch.library.define(name, "(Tensor x) -> Tensor")
