"""Model judges, as rewards and as a service."""

from relax_core import Component, hookimpl

# Holds the token of `relax serve` and of its client.
TOKEN_VARIABLE = "RELAX_SERVE_TOKEN"


@hookimpl
def relax_rewards() -> list[Component]:
    return [
        Component("judge", "relax_genrm.pointwise:Pointwise", "A model's verdict on each reply, or on each criterion"),
        Component("pairwise_judge", "relax_genrm.pairwise:Pairwise", "The share of comparisons that a reply wins"),
    ]


@hookimpl
def relax_rollout_engines() -> list[Component]:
    return [Component("openai", "relax_genrm.openai:OpenAi", "For judges: OpenAI-compatible servers at URLs")]


@hookimpl
def relax_commands() -> list[Component]:
    return [Component("serve", "relax_genrm.command:Serve", "serve the config's judges over HTTP")]
