"""Between pixels and tokens, by Qwen-Image's VAE."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from relax_diffusion.model import PATCH, Grid


def for_still_images(vae: nn.Module) -> None:
    """The VAE is a video model. Before a first frame there are only zeros, which two thirds of each kernel read."""
    for layer in vae.modules():
        if isinstance(layer, nn.Conv3d):
            layer.forward = partial(_on_one_frame, layer)  # type: ignore[method-assign]


def _on_one_frame(layer: nn.Conv3d, x: Tensor, earlier_frames: None = None) -> Tensor:
    padding = layer.kernel_size[-1] // 2
    return F.conv2d(x.squeeze(2), layer.weight[:, :, -1], layer.bias, padding=padding).unsqueeze(2)


def decode(vae: Any, latents: Tensor, grid: Grid) -> Tensor:
    """From [images, tokens, channels] to bytes, as [images, height, width, 3]."""
    planes = F.pixel_shuffle(latents.mT.unflatten(2, grid), PATCH).to(vae.dtype).contiguous()
    mean, std = (planes.new_tensor(vae.config[name])[:, None, None] for name in ("latents_mean", "latents_std"))
    # Its own `decode` would also copy each layer's input, for the frames to come.
    pixels = vae.decoder(vae.post_quant_conv((planes * std + mean).unsqueeze(2))).squeeze(2).clamp(-1, 1)
    return ((pixels.float() / 2 + 0.5) * 255).round().to(torch.uint8).permute(0, 2, 3, 1).contiguous()
