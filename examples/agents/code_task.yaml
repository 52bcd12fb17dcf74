# The model mends a function in a sandboxed shell. It needs bubblewrap, and is sized for one GPU.
#   mkdir -p runs && python examples/agents/code_task.py > runs/code_task.jsonl
model: {path: Qwen/Qwen3-1.7B}
data: {path: runs/code_task.jsonl, template_kwargs: {enable_thinking: false}}
agent:
  environments:
    sandbox: {command_timeout: 10}
  max_turns: 6
  max_context: 4096
rollout: {max_tokens: 256}
eval: {holdout: 32}
run: {dir: runs/code_task, steps: 40}
