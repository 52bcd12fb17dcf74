# LoRA by FlowGRPO with PickScore, on one machine with eight H200s. Each holds a whole copy of the 20B transformer to
# sample with, and an eighth of the one that is trained.
model:
  path: Qwen/Qwen-Image
  lora:
    rank: 64
    targets: [to_q, to_k, to_v, to_out.0, add_q_proj, add_k_proj, add_v_proj, to_add_out, net.0.proj, net.2]
data:
  path: ???
task:
  name: flow_grpo
  height: 512
  width: 512
  steps: 10
  eval_steps: 50
  guidance: 4
  noise_level: 1.2
  window: 2
  window_within: 5
reward:
  name: pickscore
estimator:
  name: global_std
rollout:
  prompts_per_step: 32
  group_size: 16
optim:
  lr: 3e-4
  minibatches: 2
backend:
  activation_checkpointing: true
eval:
  holdout: 64
run:
  dir: runs/qwen-image-flow-grpo
  ranks: 8
  steps: 500
