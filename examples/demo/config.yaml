# Teaches a 135M chat model to answer arithmetic questions within 16 tokens. Runs on a laptop's CPU.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: runs/problems.jsonl  # written by make_problems.py
reward:
  name: math
rollout:
  prompts_per_step: 4
  group_size: 8
  max_tokens: 16
optim:
  lr: 2e-5
  schedule: linear
eval:
  holdout: 96
  every: 15
run:
  dir: runs/demo
  steps: 30
