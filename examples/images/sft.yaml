# Teaches a 256M vision-language model to name a shape and its colour in two words. Runs on a laptop's CPU.
task:
  name: sft
  batch_size: 4
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
data:
  path: runs/shapes/questions.jsonl  # written by draw.py
  max_pixels: 262144  # one 512 x 512 tile, where the model's default is 17
optim:
  lr: 5e-5
  schedule: linear
eval:
  holdout: 16
run:
  dir: runs/shapes-sft
  steps: 10
