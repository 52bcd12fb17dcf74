# Start gym/servers.yaml first. The rows are those of Gym's workplace_assistant server.
model:
  path: Qwen/Qwen3-4B-Instruct-2507
data:
  path: ???
  prompt_key: responses_create_params.input
agent:
  environments:
    workplace: {name: nemo_gym, urls: ['http://127.0.0.1:8203']}
  gateway: {port: 8100}
  max_context: 16384
  limit_reward: 0
rollout:
  prompts_per_step: 16
  group_size: 8
  max_tokens: 1024
run:
  dir: runs/workplace
