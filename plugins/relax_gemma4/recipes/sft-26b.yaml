# All weights of the mixture of experts, on one machine with eight H200s. About 81 GiB on each GPU.
# Two machines with eight H100s each need about 55 GiB: run.ranks=16 backend.ep=16 launcher.name=ray.
task:
  name: sft
  batch_size: 128
  max_tokens: 8192
model:
  path: google/gemma-4-26B-A4B-it
data:
  path: ???
backend:
  name: megatron
  ep: 8
  micro_batch_tokens: 8192
  activation_checkpointing: true
optim:
  lr: 5e-6
  schedule: cosine
  warmup_steps: 20
run:
  dir: runs/gemma4-26b-sft
  ranks: 8
