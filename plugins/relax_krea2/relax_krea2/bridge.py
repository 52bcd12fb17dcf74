"""diffusers' Krea-2 blocks, with the branches of guidance laid end to end in each row."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import Krea2Pipeline
from diffusers.models.transformers.transformer_krea2 import Krea2RMSNorm
from relax_diffusion.attention import attend
from relax_diffusion.model import MAX_PROMPT_TOKENS, TEMPLATE_END_TOKENS, Grid, ImageBridge, ImageModel
from torch import Tensor, nn

from relax_core.modeling.compiling import varies

DISTILLED_SHIFT = 1.15
# A prompt may take a few more tokens inside the template than by itself.
SPARE_TOKENS = 8


class GatedAttention:
    """An attention processor: each branch sees only itself."""

    def __call__(self, attn: Any, hidden_states: Tensor, mask: None, rotations: Sequence[Tensor]) -> Tensor:
        lengths = [rotation.shape[0] for rotation in rotations]
        q, k, v = (
            layer(hidden_states).unflatten(-1, (-1, attn.head_dim)) for layer in (attn.to_q, attn.to_k, attn.to_v)
        )
        split = [x.split(lengths, 1) for x in (attn.norm_q(q), attn.norm_k(k), v)]
        mixed = torch.cat([attend(*branch) for branch in zip(split[0], split[1], split[2], rotations, strict=True)], 1)
        return attn.to_out[0](mixed * attn.to_gate(hidden_states).sigmoid())


class Krea2(ImageModel):
    def __init__(self, network: nn.Module, pipeline: Path) -> None:
        super().__init__(network, pipeline)
        self.text_shape = (self.network.config.num_text_layers, self.network.config.text_hidden_dim)
        for block in self.network.transformer_blocks:
            block.attn.set_processor(GatedAttention())
        for layer in network.modules():
            if isinstance(layer, Krea2RMSNorm):
                layer.forward = partial(_normalised, layer)

    def branches(self, x: Tensor, sigma: Tensor, texts: Sequence[Tensor], grid: Grid) -> Sequence[Tensor]:
        network = self.network
        time = network.time_embed(sigma.to(x.dtype), x.dtype)
        modulation = network.time_mod_proj(F.gelu(time, approximate="tanh"))
        image = network.img_in(x)
        # A text's own layers see neither the image nor the time, so they run once for all rows.
        fused = [network.txt_in(network.text_fusion(text[None])).expand(len(x), -1, -1) for text in texts]
        hidden = torch.cat([part for text in fused for part in (text, image)], 1)
        rotations = [self._rotation(len(text), grid, x.device) for text in texts]
        for block in self.blocks():
            hidden = block(varies(hidden, 1), modulation, rotations)
        branches = hidden.split([len(rotation) for rotation in rotations], 1)
        return [network.final_layer(branch[:, -x.shape[1] :], time) for branch in branches]

    def _rotation(self, text_tokens: int, grid: Grid, device: torch.device) -> Tensor:
        cos, sin = self.network.rotary_emb(Krea2Pipeline.prepare_position_ids(text_tokens, *grid, device))
        return torch.stack([cos[:, ::2], sin[:, ::2]], -1)


def _normalised(norm: Any, hidden: Tensor) -> Tensor:
    """The weight is an offset from 1, most of which a sum in bfloat16 would round away."""
    return F.rms_norm(hidden.float(), (norm.dim,), norm.weight.float() + 1, norm.eps).to(hidden.dtype)


class Krea2Bridge(ImageBridge):
    pipeline_class, transformer_class = "Krea2Pipeline", "Krea2Transformer2DModel"
    model_class = Krea2
    negative_prompt = ""

    def encode(self, pipeline: Any, prompt: str, device: torch.device) -> Tensor:
        room = min(len(pipeline.tokenizer.encode(prompt)) + SPARE_TOKENS, MAX_PROMPT_TOKENS) + TEMPLATE_END_TOKENS
        states, mask = pipeline.encode_prompt(prompt, device, max_sequence_length=room)
        return states[mask]

    def shift(self, pipeline: Any, tokens: int) -> float:
        return DISTILLED_SHIFT if pipeline.config.is_distilled else super().shift(pipeline, tokens)
