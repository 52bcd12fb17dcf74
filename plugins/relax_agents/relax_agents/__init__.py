"""Agents: episodes of many turns, played by environments or by programs that call a model's API."""

from relax_core import Component, hookimpl


@hookimpl
def relax_episode_agents() -> list[Component]:
    return [Component("conversation", "relax_agents.agent:Conversations", "Conversations with each row's environment")]


@hookimpl
def relax_environments() -> list[Component]:
    package = "relax_agents.environments"
    return [
        Component("python", f"{package}.python:PythonClass", "A Python class with reset and step"),
        Component("tools", f"{package}.tools:Tools", "Python functions that the model may call"),
        Component("sandbox", f"{package}.shell:Shell", "A shell under bubblewrap, and each row's test"),
        Component("command", f"{package}.command:Command", "Any program that calls OpenAI's or Anthropic's API"),
        Component("nemo_gym", f"{package}.nemo_gym:NemoGym", "A NeMo Gym agent server"),
    ]


@hookimpl
def relax_tool_parsers() -> list[Component]:
    return [
        Component("hermes", "relax_agents.parsers:Hermes", "JSON between <tool_call> tags"),
        Component("qwen_xml", "relax_agents.parsers:QwenXml", "<function=...> and <parameter=...> tags"),
        Component("llama3", "relax_agents.parsers:Llama3", "A reply that is one JSON object"),
        Component("gemma4", "relax_agents.parsers:Gemma4", "call:name{...}, and the thought channel"),
    ]


@hookimpl
def relax_advantage_estimators() -> list[Component]:
    return [Component("custom", "relax_agents.advantages:Custom", "Your function's, for each conversation or turn")]
