"""The megatron-core backend: data, tensor, pipeline, context and expert parallelism."""

import warnings

from relax_core import Component, hookimpl

# On every rank, megatron-core names the optional libraries that it lacks, and its own deprecated or experimental parts.
NOISE = "Apex|Transformer Engine|absl|CUDA_DEVICE_MAX|deprecated|experimental"
warnings.filterwarnings("ignore", f"(?s).*({NOISE})", module="megatron")
warnings.filterwarnings("ignore", ".*(reduce_scatter_tensor|all_gather_into_tensor)` is deprecated", FutureWarning)


@hookimpl
def relax_backends() -> list[Component]:
    return [Component("megatron", "relax_megatron.factory:Megatron", "megatron-core in any parallel layout")]


@hookimpl
def relax_megatron_bridges() -> list[Component]:
    return [
        Component("llama", "relax_megatron.bridges:Llama", "Llama 2 and 3, SmolLM2"),
        Component("qwen2", "relax_megatron.bridges:Qwen2", "Qwen2 and Qwen2.5"),
        Component("qwen3", "relax_megatron.bridges:Qwen3", "Dense Qwen3"),
        Component("qwen3_moe", "relax_megatron.bridges:Qwen3Moe", "Qwen3 with experts"),
        Component("qwen3_vl", "relax_megatron.qwen3_vl:Qwen3Vl", "Dense Qwen3-VL, with images and video"),
    ]
