# The same lesson as sft.yaml, learnt from a reward: the overlap of the reply's words with the answer's.
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
data:
  path: runs/shapes/questions.jsonl  # written by draw.py
  max_pixels: 262144
reward:
  name: f1
rollout:
  prompts_per_step: 2
  group_size: 8
  max_tokens: 12
optim:
  lr: 2e-5
  schedule: linear
eval:
  holdout: 16
run:
  dir: runs/shapes-rl
  steps: 12
