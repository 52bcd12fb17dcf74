# LoRA by async DiffusionNFT with the OCR reward, on four GPUs: two train while two sample the next 64 images.
# Each prompt quotes the text that its image should show.
model:
  path: krea/Krea-2-Raw
  dtype: bfloat16
  lora:
    rank: 32
data:
  path: ???
task:
  name: nft
  height: 1024
  width: 1024
  steps: 10
  eval_steps: 28
  ref_coef: 1e-4
reward:
  name: ocr
estimator:
  name: global_std
rollout:
  prompts_per_step: 8
  group_size: 8
  staleness: 1
optim:
  lr: 3e-4
engine:
  name: image_workers
  workers: 2
backend:
  activation_checkpointing: true
eval:
  holdout: 32
run:
  dir: runs/krea2-nft-ocr
  ranks: 2
  steps: 200
