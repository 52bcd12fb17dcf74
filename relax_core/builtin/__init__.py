"""The default components. They register like any plugin, and nothing else in the core imports them."""

from relax_core import Component, hookimpl


def _components(module: str, *rows: tuple[str, str, str]) -> list[Component]:
    return [Component(name, f"{__name__}.{module}:{cls}", summary) for name, cls, summary in rows]


@hookimpl
def relax_tasks() -> list[Component]:
    return [
        *_components("rl.task", ("rl", "RlTask", "Sample replies, score them, and learn from the scores")),
        *_components("supervised.sft", ("sft", "Sft", "Learn the replies in the data")),
        *_components(
            "supervised.preference",
            ("dpo", "Dpo", "Prefer each pair's chosen reply, by direct preference optimisation"),
            ("reward_model", "RewardModel", "Learn a score that ranks each pair's chosen reply higher"),
        ),
        *_components("supervised.classification", ("classification", "Classification", "Learn classes or numbers")),
    ]


@hookimpl
def relax_model_bridges() -> list[Component]:
    return _components("hf_bridge", ("hf", "HfBridge", "Any causal language model that transformers loads"))


@hookimpl
def relax_loss_mask_dialects() -> list[Component]:
    return [
        *_components("dialects.markers", ("markers", "GenerationMarkers", "The template's {% generation %} blocks")),
        *_components("dialects.chatml", ("chatml", "ChatMl", "Turns between <|im_start|> and <|im_end|>")),
        *_components("dialects.llama3", ("llama3", "Llama3", "Turns with a header, closed by <|eot_id|>")),
        *_components("dialects.general", ("general", "General", "Probes an unknown template, and refuses if in doubt")),
        Component("plain", "relax_core.data.templating.plain:Plain", "No template: the text as it is, then EOS"),
    ]


@hookimpl
def relax_rollout_engines() -> list[Component]:
    return [
        *_components("engine.factory", ("embedded", "Embedded", "Samples in the trainer's process")),
        *_components("sglang.factory", ("sglang", "Sglang", "A pool of SGLang servers, started here or at URLs")),
    ]


@hookimpl
def relax_weight_sync_strategies() -> list[Component]:
    return [
        *_components("colocated", ("colocated", "Colocated", "Shares tensors with an engine in the same process")),
        *_components("sglang.files", ("files", "Files", "Writes a checkpoint, which SGLang servers load")),
        *_components("sglang.broadcast", ("broadcast", "Broadcast", "Sends buckets to SGLang servers by NCCL or gloo")),
        *_components(
            "sglang.shared", ("shared", "Shared", "Shares host memory with SGLang servers on the same machine")
        ),
        *_components("sglang.delta", ("delta", "Delta", "Sends SGLang servers only the values that changed")),
        *_components("sglang.adapter", ("adapter", "Adapter", "Sends SGLang servers only the LoRA adapter")),
    ]


@hookimpl
def relax_launchers() -> list[Component]:
    return _components("local", ("local", "Local", "Runs everything on this machine"))


@hookimpl
def relax_advantage_estimators() -> list[Component]:
    return _components(
        "estimators",
        ("grpo", "Grpo", "Reward minus the group's mean, over the group's deviation"),
        ("dr_grpo", "DrGrpo", "Reward minus the group's mean"),
        ("global_std", "GlobalStd", "Reward minus the group's mean, over the step's deviation"),
        ("rloo", "Rloo", "Reward minus the mean of the group's other replies"),
        ("reinforce_pp", "ReinforcePlusPlus", "Discounted returns, whitened over the step's tokens"),
        ("reinforce_pp_baseline", "ReinforcePlusPlusBaseline", "Group-centred rewards, whitened over tokens"),
        ("gdpo", "Gdpo", "Each reward part normalised in its group, then summed and normalised over replies"),
        ("gdpo_token", "GdpoToken", "The same sum, whitened over tokens"),
        ("gae", "Gae", "Generalised advantage estimation with a trained critic, as in PPO"),
    )


@hookimpl
def relax_losses() -> list[Component]:
    return _components(
        "losses",
        ("ppo", "PpoClip", "The clipped ratio, with optional asymmetric and dual clipping"),
        ("gspo", "Gspo", "The clipped ratio of whole replies"),
        ("cispo", "Cispo", "Clips the weight and keeps every token's gradient"),
        ("sapo", "Sapo", "A sigmoid gate in place of the clip"),
    )


@hookimpl
def relax_filters() -> list[Component]:
    return _components("filters", ("dynamic", "Dynamic", "Drops groups whose rewards are all equal, as in DAPO"))


@hookimpl
def relax_rewards() -> list[Component]:
    return [
        *_components("rewards.math", ("math", "Math", "1 if the final answer equals the label, by math-verify")),
        *_components("rewards.dapo", ("dapo", "Dapo", "1 if the last `Answer:` line has the integer label, else -1")),
        *_components(
            "rewards.text",
            ("f1", "F1", "Overlap of the reply's words with the label's"),
            ("boxed_f1", "BoxedF1", "The same, for the last boxed answer"),
            ("multiple_choice", "MultipleChoice", "1 if the last <answer> tag holds the label"),
        ),
        *_components("rewards.gym", ("reasoning_gym", "ReasoningGym", "The scorer of the row's reasoning-gym task")),
        *_components("rewards.remote", ("http", "Http", "Posts each reply to a server, which returns the score")),
        *_components("rewards.overlong", ("overlong", "Overlong", "DAPO's soft length penalty, from 0 to -1")),
        *_components("rewards.function", ("function", "Function", "Your own function, named as file.py:function")),
    ]
