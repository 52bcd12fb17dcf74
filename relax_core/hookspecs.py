"""The hooks. Each only registers components; from then on the core calls plain objects."""

# A hook's spec is its signature alone.
# mypy: disable-error-code="empty-body"

from dataclasses import dataclass

import pluggy

hookspec = pluggy.HookspecMarker("relax")
hookimpl = pluggy.HookimplMarker("relax")


@dataclass(frozen=True)
class Component:
    """A named dataclass whose fields are its options.

    Give `target` as "module:Class" so that its module is imported only by the runs that use it.
    """

    name: str
    target: str | type
    summary: str


# The config section that chooses among each hook's components.
HOOKS = {
    "bridge": "relax_model_bridges",
    "estimator": "relax_advantage_estimators",
    "dialect": "relax_loss_mask_dialects",
    "weight_sync": "relax_weight_sync_strategies",
    "engine": "relax_rollout_engines",
    "backend": "relax_backends",
    "megatron_bridge": "relax_megatron_bridges",  # chosen by model_type
    "task": "relax_tasks",
    "loss": "relax_losses",
    "reward": "relax_rewards",
    "filter": "relax_filters",
    "launcher": "relax_launchers",
    "agent": "relax_episode_agents",
    "environment": "relax_environments",  # chosen under agent.environments
    "tool_parser": "relax_tool_parsers",  # chosen by agent.tool_parser
    "command": "relax_commands",  # chosen on the command line
}


@hookspec
def relax_model_bridges() -> list[Component]:
    """`ModelBridge`s. One named after a checkpoint's `model_type` is chosen for it."""


@hookspec
def relax_advantage_estimators() -> list[Component]:
    """`AdvantageEstimator`s."""


@hookspec
def relax_loss_mask_dialects() -> list[Component]:
    """`LossMaskDialect`s."""


@hookspec
def relax_weight_sync_strategies() -> list[Component]:
    """`WeightSync`s."""


@hookspec
def relax_rollout_engines() -> list[Component]:
    """`EngineFactory`s."""


@hookspec
def relax_backends() -> list[Component]:
    """`BackendFactory`s."""


@hookspec
def relax_megatron_bridges() -> list[Component]:
    """`relax_megatron.bridge.MegatronBridge`s, each named after a `model_type`."""


@hookspec
def relax_tasks() -> list[Component]:
    """`Task`s."""


@hookspec
def relax_losses() -> list[Component]:
    """`PolicyLoss`es."""


@hookspec
def relax_rewards() -> list[Component]:
    """`Reward`s."""


@hookspec
def relax_filters() -> list[Component]:
    """`GroupFilter`s."""


@hookspec
def relax_launchers() -> list[Component]:
    """`Launcher`s."""


@hookspec
def relax_episode_agents() -> list[Component]:
    """`Agent`s."""


@hookspec
def relax_environments() -> list[Component]:
    """`relax_agents.environments.Environment`s."""


@hookspec
def relax_tool_parsers() -> list[Component]:
    """`relax_agents.parsers.ToolParser`s."""


@hookspec
def relax_commands() -> list[Component]:
    """`Command`s, each run as `relax NAME`."""
