# All weights of the dense model, on one machine with eight H200s. About 82 GiB on each GPU.
# Two machines with eight H100s each need about 54 GiB: run.ranks=16 launcher.name=ray.
task:
  name: sft
  batch_size: 128
  max_tokens: 8192
model:
  path: google/gemma-4-31B-it
data:
  path: ???
backend:
  name: fsdp
  micro_batch_tokens: 8192
  activation_checkpointing: true
optim:
  lr: 5e-6
  schedule: cosine
  warmup_steps: 20
run:
  dir: runs/gemma4-31b-sft
  ranks: 8
