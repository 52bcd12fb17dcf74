# All weights of the dense model, on one machine with eight H200s, where four SGLang servers take turns with the
# trainer. About 82 GiB on each GPU in training, and 112 GiB in sampling. Set engine.command to SGLang's environment.
model:
  path: google/gemma-4-31B-it
data:
  path: ???
  max_prompt_tokens: 2048
reward:
  name: math
estimator:
  name: grpo
rollout:
  prompts_per_step: 64
  group_size: 8
  max_tokens: 4096
backend:
  name: fsdp
  micro_batch_tokens: 8192
  activation_checkpointing: true
engine:
  name: sglang
  servers: 4
  gpus_each: 2
  colocated: true
  args: --mem-fraction-static 0.7
optim:
  lr: 1e-6
run:
  dir: runs/gemma4-31b-grpo
  ranks: 8
