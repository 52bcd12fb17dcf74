"""What Megatron must know of an architecture. A package registers a subclass under the checkpoint's `model_type`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.transformer import ModuleSpec, TransformerLayerSubmodules
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from torch import Tensor, nn
from torch.nn.functional import silu

from relax_core import UserError
from relax_core.interfaces.bridge import Classes, LanguageModel, read_model_config
from relax_core.job import Job
from relax_megatron.layers import ForestAttention, Layer, RmsNorm, linear_layers
from relax_megatron.pickling import keep_pickles_portable
from relax_megatron.sources import Source, by_input, by_output, whole
from relax_megatron.stage import Stage

KIND = "megatron_bridge"

keep_pickles_portable()


class MegatronBridge:
    """As it stands, a pre-norm decoder with rotary attention and a gated feed-forward layer, named as Llama is."""

    prefix = "model."  # of the decoder in transformers' network
    stage: type[Stage] = Stage
    qk_norm = False
    reads_media = False
    first_stage_layers = 1  # those that must run where the embedding does

    def __init__(self, outline: LanguageModel) -> None:
        """`outline` is transformers' network without its weights."""
        self.outline, network = outline, outline.network
        self.config: Any = network.config.get_text_config()  # type: ignore[union-attr, operator]
        self.shapes = {name: tuple(weight.shape) for name, weight in network.state_dict().items()}
        self.weight_names = [name for name, _ in network.named_parameters()]
        self.classes = self.shapes[f"{outline.class_head}.weight"][0] if outline.class_head else 0
        self.padding_id: Any = network.get_submodule(f"{self.prefix}embed_tokens").padding_idx
        self.is_tied = not self.classes and "lm_head.weight" not in self.weight_names

    def check(self) -> None:
        """Raise UserError for a variant that these layers would compute wrongly."""
        if any(kind in str(self.config.rope_parameters) for kind in ("'dynamic'", "'longrope'")):
            raise UserError("model.path: the backend megatron runs no rotary embedding that changes with the length.")
        if (activation := getattr(self.config, "hidden_act", "silu")) != "silu":
            raise UserError(f"model.path: the backend megatron has no activation {activation} for this architecture.")

    def sizes(self) -> dict[str, Any]:
        """Arguments of megatron-core's `TransformerConfig`."""
        return self.layer_sizes(0) | {
            "hidden_size": self.config.hidden_size,
            "layernorm_epsilon": self.config.rms_norm_eps,
            "qk_layernorm": self.qk_norm,
            "activation_func": silu,
            "gated_linear_unit": True,
            "bias_activation_fusion": True,
        }

    def layer_sizes(self, number: int) -> dict[str, Any]:
        """Those of `sizes` that may differ from layer to layer."""
        config = self.layer_config(number)
        return {
            "ffn_hidden_size": config.intermediate_size,
            "num_attention_heads": config.num_attention_heads,
            "num_query_groups": config.num_key_value_heads,
            "kv_channels": getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        }

    def layer_config(self, number: int) -> Any:
        return self.config.per_layer_config[number] if self.config.is_heterogeneous else self.config

    def layer(self, number: int) -> ModuleSpec:
        submodules = TransformerLayerSubmodules(
            input_layernorm=RmsNorm, self_attention=self.attention(number), self_attn_bda=get_bias_dropout_add,
            pre_mlp_layernorm=RmsNorm, mlp=self.mlp(number), mlp_bda=get_bias_dropout_add,
        )  # fmt: skip
        return ModuleSpec(Layer, submodules=submodules)

    def attention(self, number: int) -> ModuleSpec:
        linear, norm = linear_layers(), RmsNorm if self.qk_norm else None
        submodules = SelfAttentionSubmodules(
            linear_qkv=linear.column_parallel_linear(), core_attention=self.core_attention(number),
            linear_proj=linear.row_parallel_linear(), q_layernorm=norm, k_layernorm=norm,
        )  # fmt: skip
        return ModuleSpec(SelfAttention, submodules=submodules)

    def core_attention(self, number: int) -> Callable[..., ForestAttention]:
        return partial(ForestAttention, window=self.window(number))

    def window(self, number: int) -> int:
        """How many tokens back a query sees, itself included, or 0 for all."""
        kinds = getattr(self.config, "layer_types", None)
        slides = not kinds or kinds[number] == "sliding_attention"
        return (slides and getattr(self.config, "sliding_window", None)) or 0

    def mlp(self, number: int) -> Callable[..., nn.Module]:
        linear = linear_layers()
        submodules = MLPSubmodules(linear_fc1=linear.column_parallel_linear(), linear_fc2=linear.row_parallel_linear())
        return partial(MLP.as_mlp_submodule, submodules, ffn_hidden_size=self.layer_sizes(number)["ffn_hidden_size"])

    def rotary(self) -> nn.Module:
        """transformers' own, so that every kind of scaling is as the sampler has it."""
        return type(self.outline.network.get_submodule(f"{self.prefix}rotary_emb"))(self.config)

    def final_logits(self, logits: Tensor) -> Tensor:
        """Any scaling or soft-capping."""
        return logits

    def sources(self) -> dict[str, Source]:
        """By each name that a stage gives a parameter or a stored buffer."""
        embedding = by_output(f"{self.prefix}embed_tokens.weight")
        readout = embedding if self.is_tied else by_output("lm_head.weight")
        sources = {
            "embedding.weight": embedding,
            "norm.weight": whole(f"{self.prefix}norm.weight"),
            "readout.weight": whole(f"{self.outline.class_head}.weight") if self.classes else readout,
        }
        for number in range(self.config.num_hidden_layers):
            for name, source in (self.attention_sources(number) | self.mlp_sources(number)).items():
                sources[f"layers.{number}.{name}"] = source.under(f"{self.prefix}layers.{number}.")
        return sources

    def attention_sources(self, number: int) -> dict[str, Source]:
        norms = {f"self_attention.{x}_layernorm.weight": whole(f"self_attn.{x}_norm.weight") for x in "qk"}
        return {
            "input_layernorm.weight": whole("input_layernorm.weight"),
            "self_attention.linear_qkv.weight": self.qkv(number, "weight"),
            "self_attention.linear_proj.weight": by_input("self_attn.o_proj.weight"),
        } | (norms if self.qk_norm else {})

    def qkv(self, number: int, kind: str) -> Source:
        groups = self.layer_sizes(number)["num_query_groups"]
        return by_output(*(f"self_attn.{x}_proj.{kind}" for x in "qkv"), blocks=groups)

    def mlp_sources(self, number: int) -> dict[str, Source]:
        return {
            "pre_mlp_layernorm.weight": whole("post_attention_layernorm.weight"),
            "mlp.linear_fc1.weight": by_output("mlp.gate_proj.weight", "mlp.up_proj.weight"),
            "mlp.linear_fc2.weight": by_input("mlp.down_proj.weight"),
        }

    def leaves_out(self, name: str) -> bool:
        """Whether this weight of transformers', such as a tower's, is not built. An export has the base's."""
        return False


def bridge_of(job: Job, classes: Classes | None = None) -> MegatronBridge:
    """Loads no weights."""
    model_type, known = read_model_config(job.model_path).get("model_type"), job.registry.names(KIND)
    if model_type not in known:
        raise UserError(
            f"model.path: the backend megatron has no bridge for {model_type} models, only for {', '.join(known)}. "
            "backend.name=fsdp trains any model that transformers loads."
        )
    _ = job.model  # Its errors say best what is wrong with a checkpoint.
    if not (outline := job.bridge.outline(job.model_path, classes)):
        raise UserError(
            f"The backend megatron needs a model's outline, which {job.config.bridge['name']} does not give."
        )
    bridge: MegatronBridge = job.registry.load(KIND, model_type)(outline)
    if job.uses_media and not bridge.reads_media:
        raise UserError(f"data.path has media, but the backend megatron runs {model_type} models only on text.")
    bridge.reads_media = job.uses_media
    bridge.check()
    mapped = {name for source in bridge.sources().values() for name in source.names}
    for name in bridge.weight_names:
        if name not in mapped and not bridge.leaves_out(name):
            raise UserError(f"model.path: the backend megatron's {model_type} layers have no place for {name}.")
    return bridge
