# run.py adds the model, the prompts and the run's folder.
task: {name: nft, height: 24, width: 48, steps: 8, trained_steps: 4, adv_clip: 1.0}
reward: {name: ocr, one_line: true}
model: {lora: {rank: 16}}
rollout: {prompts_per_step: 6, group_size: 8}
optim: {lr: 2e-3}
run: {steps: 40}
eval: {every: 20, samples: 16}
