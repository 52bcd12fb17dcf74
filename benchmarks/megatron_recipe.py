"""The usual way to train a policy on megatron-core: `GPTModel`, flat packing, an old-log-prob pass and full logits.

Where Transformer Engine would supply kernels it has torch's FlashAttention, and Relax's fused norm and rotation.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from megatron.core.distributed import finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerLayer
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from relax_megatron.layers import RmsNorm, rotated
from relax_megatron.optimizer import with_gradient_buffers
from relax_megatron.stage import Stage
from torch import Tensor, nn

from relax_core.modeling.packing import deal
from relax_core.samples import Sample, upload

STAGE_NAMES = {
    "embedding.word_embeddings.": "embedding.",
    "decoder.final_layernorm.": "norm.",
    "output_layer.": "readout.",
    "decoder.": "",
}


@dataclass
class Packed:
    ids: Tensor
    labels: Tensor
    trained: Tensor
    advantage: Tensor
    starts: Tensor
    longest: int
    rotary: Sequence[Tensor]
    old_logp: Tensor | None = None


class FlashAttention(nn.Module):
    def __init__(self, **_: object) -> None:
        super().__init__()

    def forward(self, q: Tensor, k: Tensor, v: Tensor, batch: Packed, **_: object) -> Tensor:
        q, k = (rotated(x.squeeze(1), *batch.rotary) for x in (q, k))
        lengths = (batch.starts, batch.starts, batch.longest, batch.longest)
        attended, *_ = torch.ops.aten._flash_attention_forward(q, k, v.squeeze(1), *lengths, 0.0, True, False)
        return attended.flatten(1)[:, None]


class Recipe:
    def __init__(self, stage: Stage) -> None:
        """With the sizes and the weights of a stage that holds a whole dense model."""
        bridge, self._rotary, self._like = stage.bridge, stage.rotary, stage.norm.weight
        fusions = {"bias_activation_fusion": True, "cross_entropy_loss_fusion": True}
        config = replace(stage.config, **fusions, finalize_model_grads_func=finalize_model_grads)
        layers = [replace(bridge.layer(number), module=TransformerLayer) for number in range(config.num_layers)]
        for layer in layers:
            layer.submodules.self_attention.submodules.core_attention = FlashAttention
        model = GPTModel(
            config, TransformerBlockSubmodules(layers, RmsNorm), bridge.config.vocab_size, 0,
            share_embeddings_and_output_weights=bridge.is_tied, position_embedding_type="none",
        ).to(self._like.device)  # fmt: skip
        for name, parameter in model.named_parameters():
            prefix = next(prefix for prefix in STAGE_NAMES if name.startswith(prefix))
            parameter.detach().copy_(stage.get_parameter(STAGE_NAMES[prefix] + name.removeprefix(prefix)).detach())
        self._model = with_gradient_buffers(model, stage.groups)
        settings = OptimizerConfig(lr=1e-9, bf16=True, params_dtype=torch.bfloat16, use_distributed_optimizer=True)
        self._optimizer = get_megatron_optimizer(settings, [self._model], use_gloo_process_groups=False)
        for group in self._optimizer.param_groups:
            group["fused"] = True

    def step(self, groups: Sequence[Sequence[Sample]], budget: int) -> float:
        """Returns the gradient's norm."""
        samples = [sample for group in groups for sample in group]
        sizes = [len(sample.ids) - 1 for sample in samples]
        batches = [self._packed([samples[i] for i in share]) for share in deal(sizes, -(-sum(sizes) // budget))]
        schedule = partial(
            get_forward_backward_func(), forward_step_func=self._forward, model=self._model,
            num_microbatches=len(batches), seq_length=budget, micro_batch_size=1,
        )  # fmt: skip
        with torch.no_grad():
            schedule(data_iterator=iter(batches), forward_only=True)
        self._model.zero_grad_buffer()
        schedule(data_iterator=iter(batches), forward_only=False)
        return float(self._optimizer.step()[1])

    def _packed(self, samples: Sequence[Sample]) -> Packed:
        def joined(arrays: Iterator[np.ndarray]) -> Tensor:
            return upload(np.concatenate(list(arrays)), self._like.device)

        lengths = [len(sample.ids) - 1 for sample in samples]
        return Packed(
            joined(sample.ids[:-1] for sample in samples).long()[None],
            joined(sample.ids[1:] for sample in samples).long()[None],
            joined(sample.trained[1:] for sample in samples),
            joined(np.full(len(sample.ids) - 1, sample.signals["advantage"][0]) for sample in samples),
            upload(np.cumsum([0, *lengths], dtype=np.int32), self._like.device),
            max(lengths),
            [table[0] for table in self._rotary(self._like, joined(map(np.arange, lengths))[None])],
        )

    def _forward(self, batches: Iterator[Packed], model: nn.Module) -> tuple[Tensor, object]:
        batch = next(batches)
        logp = -model(batch.ids, None, batch, labels=batch.labels)[0]
        if batch.old_logp is None:
            batch.old_logp = logp
        terms = clipped_terms(logp, batch.old_logp, batch.advantage)
        return (terms * batch.trained).sum(), lambda loss: (loss, batch.trained.sum(dtype=torch.int32), None)


def clipped_terms(logp: Tensor, old_logp: Tensor, advantage: Tensor) -> Tensor:
    ratio = (logp - old_logp).exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
