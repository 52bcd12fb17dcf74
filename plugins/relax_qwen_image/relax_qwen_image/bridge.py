"""diffusers' Qwen-Image blocks, with the branches of guidance laid end to end in each row."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from relax_diffusion.attention import attend
from relax_diffusion.model import TRANSFORMER, Grid, ImageBridge, ImageModel, part_config
from torch import Tensor, nn

from relax_core import UserError
from relax_core.interfaces.bridge import ModelInfo
from relax_core.modeling.compiling import varies

OTHER_VARIANTS = ("guidance_embeds", "zero_cond_t", "use_additional_t_cond", "use_layer3d_rope")


class JointAttention:
    """An attention processor: each branch's text and image see each other, and no other branch."""

    def __call__(
        self, attn: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, image_rotary_emb: Sequence[Tensor],
        attention_mask: None = None, encoder_hidden_states_mask: None = None,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        image_tokens = hidden_states.shape[1] // len(image_rotary_emb)
        lengths = [rotation.shape[0] - image_tokens for rotation in image_rotary_emb]

        def joined(for_text: nn.Module, for_image: nn.Module, norms: Sequence[nn.Module] = ()) -> list[Tensor]:
            text = for_text(encoder_hidden_states).unflatten(-1, (attn.heads, -1))
            image = for_image(hidden_states).unflatten(-1, (attn.heads, -1))
            if norms:
                text, image = norms[0](text), norms[1](image)
            pairs = zip(text.split(lengths, 1), image.split([image_tokens] * len(lengths), 1), strict=True)
            return [torch.cat(pair, 1) for pair in pairs]

        queries = joined(attn.add_q_proj, attn.to_q, (attn.norm_added_q, attn.norm_q))
        keys = joined(attn.add_k_proj, attn.to_k, (attn.norm_added_k, attn.norm_k))
        values = joined(attn.add_v_proj, attn.to_v)
        mixed = [attend(*branch) for branch in zip(queries, keys, values, image_rotary_emb, strict=True)]
        image = torch.cat([branch[:, -image_tokens:] for branch in mixed], 1)
        text = torch.cat([branch[:, :-image_tokens] for branch in mixed], 1)
        return attn.to_out[0](image), attn.to_add_out(text)


class QwenImage(ImageModel):
    def __init__(self, network: nn.Module, pipeline: Path) -> None:
        super().__init__(network, pipeline)
        self.text_shape = (self.network.config.joint_attention_dim,)
        self.network.set_attn_processor(JointAttention())

    def branches(self, x: Tensor, sigma: Tensor, texts: Sequence[Tensor], grid: Grid) -> Sequence[Tensor]:
        network = self.network
        image = network.img_in(x).repeat(1, len(texts), 1)
        text = network.txt_in(network.txt_norm(torch.cat(list(texts)))).repeat(len(x), 1, 1)
        # Rounded as the pipeline rounds it.
        time = network.time_text_embed((sigma * 1000).to(x.dtype) / 1000, image)
        of_image, of_text = network.pos_embed([(1, *grid)], x.device, max(map(len, texts)))
        rotations = [torch.view_as_real(torch.cat([of_text[: len(own)], of_image])).clone() for own in texts]
        for block in self.blocks():
            text, image = block(image, varies(text, 1), None, time, rotations)
        return network.proj_out(network.norm_out(image, time)).chunk(len(texts), 1)

    def guided(self, positive: Tensor, negative: Tensor, guidance: float) -> Tensor:
        """Each token keeps the length of its unguided velocity."""
        guided = super().guided(positive, negative, guidance)
        return guided * (positive.norm(dim=-1, keepdim=True) / guided.norm(dim=-1, keepdim=True))


class QwenImageBridge(ImageBridge):
    pipeline_class, transformer_class = "QwenImagePipeline", "QwenImageTransformer2DModel"
    model_class = QwenImage
    negative_prompt = " "
    sglang_id = "Qwen-Image"

    def inspect(self, path: str) -> ModelInfo:
        if found := list(filter(part_config(path, TRANSFORMER).get, OTHER_VARIANTS)):
            raise UserError(f"model.path: {path} is a variant of Qwen-Image with {found[0]}, which is not supported.")
        return super().inspect(path)

    def encode(self, pipeline: Any, prompt: str, device: torch.device) -> Tensor:
        return pipeline.encode_prompt(prompt, device)[0][0]
