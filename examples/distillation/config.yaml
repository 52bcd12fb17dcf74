# Two teachers, small enough for a CPU. From the repository's root: relax train examples/distillation/config.yaml
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {path: examples/distillation/prompts.jsonl}
rollout: {prompts_per_step: 8, group_size: 2, max_tokens: 24}
optim: {lr: 2e-5}
eval: {holdout: 12, samples: 8}
run: {dir: runs/distillation, steps: 10}

teachers:
  chat: {model: HuggingFaceTB/SmolLM2-360M-Instruct, sources: [sums]}
  prose: {model: HuggingFaceTB/SmolLM2-360M, sources: [describe], weight: 0.3}
