# Start gym/r2e.yaml first. Gym writes the prompts itself, so prompt_key only names each row in the records.
model:
  path: Qwen/Qwen3-4B-Instruct-2507
data:
  path: ???
  prompt_key: responses_create_params.metadata.problem_statement
agent:
  environments:
    r2e: {name: nemo_gym, urls: ['http://127.0.0.1:8205']}
  gateway: {port: 8100}
  max_context: 65536
  max_turns: 100
  timeout: 3600
  concurrency: 16
  limit_reward: 0
rollout:
  prompts_per_step: 16
  group_size: 8
  max_tokens: 4096
run:
  dir: runs/r2e
