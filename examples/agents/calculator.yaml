# Teaches a 135M chat model to call a calculator and report its result. Runs on a laptop's CPU.
#   mkdir -p runs && python examples/agents/calculator.py > runs/calculator.jsonl
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: runs/calculator.jsonl
agent:
  environments:
    tools:
      functions: [examples/agents/calculator.py:calculate]
  max_turns: 2
reward:
  name: examples/agents/calculator.py:score
rollout:
  prompts_per_step: 3
  group_size: 8
  max_tokens: 40
optim:
  lr: 2e-5
eval:
  holdout: 32
  temperature: 1
run:
  dir: runs/calculator
  steps: 8
