# Adapters on the attention, the feed-forward layers and the experts, on one machine with eight H200s. Each rank samples
# on its own, and trains through the experts that it chose. About 102 GiB on each GPU.
model:
  path: google/gemma-4-26B-A4B-it
  lora:
    rank: 16
    targets: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj, experts]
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
  name: megatron
  ep: 8
  micro_batch_tokens: 8192
  activation_checkpointing: true
engine:
  name: embedded
  cache_tokens: 131072
optim:
  lr: 1e-5
run:
  dir: runs/gemma4-26b-grpo
  ranks: 8
