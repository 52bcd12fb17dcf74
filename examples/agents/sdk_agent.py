"""An agent of the OpenAI Agents SDK. It finds the policy through OPENAI_BASE_URL and OPENAI_API_KEY."""

import json
import os
from pathlib import Path

from agents import Agent, Runner, function_tool


@function_tool
def multiply(a: int, b: int) -> int:
    """Multiplies two numbers."""
    return a * b


task = json.loads(Path(os.environ["RELAX_INPUT_JSON"]).read_text())
agent = Agent(name="Calculator", instructions="Use the tool for products.", tools=[multiply])
print(Runner.run_sync(agent, task["messages"]).final_output)
