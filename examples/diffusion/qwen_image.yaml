# run.py adds the model, the prompts and the run's folder.
task: {name: flow_grpo, height: 24, width: 48, steps: 8, window: 2, window_within: 3, noise_level: 0.9}
reward: {name: ocr, one_line: true}
rollout: {prompts_per_step: 6, group_size: 8}
optim: {lr: 5e-4}
run: {steps: 60}
eval: {every: 20, samples: 16}
