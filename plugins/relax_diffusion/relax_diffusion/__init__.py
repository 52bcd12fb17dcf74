"""RL for flow-matching image models: its tasks, engines and rewards."""

from relax_core import Component, hookimpl


@hookimpl
def relax_tasks() -> list[Component]:
    return [
        Component("flow_grpo", f"{__name__}.flow_grpo:FlowGrpo", "RL for an image model, through its noisy steps"),
        Component("nft", f"{__name__}.nft:Nft", "RL for an image model by DiffusionNFT, from finished images alone"),
    ]


@hookimpl
def relax_rollout_engines() -> list[Component]:
    return [
        Component("image_embedded", f"{__name__}.embedded:Embedded", "Samples images in the trainer's process"),
        Component("image_workers", f"{__name__}.workers:Workers", "Samples images in processes with GPUs of their own"),
        Component("image_sglang", f"{__name__}.sglang:Sglang", "Samples images on SGLang's diffusion servers"),
    ]


@hookimpl
def relax_weight_sync_strategies() -> list[Component]:
    return [
        Component("image_weights", f"{__name__}.workers:AllWeights", "Sends image servers every weight"),
        Component("image_adapter", f"{__name__}.workers:AdapterAlone", "Sends image workers only the LoRA adapter"),
    ]


@hookimpl
def relax_rewards() -> list[Component]:
    return [
        Component("ocr", f"{__name__}.rewards:Ocr", "How well an image spells the text that its prompt quotes"),
        Component("compressibility", f"{__name__}.rewards:Compressibility", "Minus an image's bits a pixel, as a JPEG"),
        Component("pickscore", f"{__name__}.pickscore:PickScore", "How much people would like an image for its prompt"),
    ]
