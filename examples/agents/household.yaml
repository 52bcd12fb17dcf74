# ALFWorld, with on-policy distillation from a larger model beside the games' own reward. It is sized for one large GPU.
#   pip install alfworld && alfworld-download
#   mkdir -p runs && python examples/agents/household.py ~/.cache/alfworld/json_2.1.1/train > runs/household.jsonl
model: {path: Qwen/Qwen3-1.7B}
data: {path: runs/household.jsonl, template_kwargs: {enable_thinking: false}}
agent:
  environments:
    python: {path: 'examples/agents/household.py:Household'}
  max_turns: 30
  max_context: 16384
teachers:
  large: {model: Qwen/Qwen3-8B}
rollout: {group_size: 4, max_tokens: 32}
eval: {holdout: 64}
run: {dir: runs/household, steps: 100}
