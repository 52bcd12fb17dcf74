# Start gym/servers.yaml first. The rows are those of Gym's reasoning_gym server.
model:
  path: Qwen/Qwen3-4B-Instruct-2507
data:
  path: ???
  prompt_key: responses_create_params.input
agent:
  environments:
    reasoning: {name: nemo_gym, urls: ['http://127.0.0.1:8204']}
  gateway: {port: 8100}
  max_context: 8192
rollout:
  prompts_per_step: 16
  group_size: 8
  max_tokens: 4096
run:
  dir: runs/reasoning-gym
