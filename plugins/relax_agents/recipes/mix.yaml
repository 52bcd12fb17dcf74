# Start gym/servers.yaml first. Each file's name here is that of its environment.
model:
  path: Qwen/Qwen3-4B-Instruct-2507
data:
  mix:
    calendar: {path: '???', weight: 1}
    workplace: {path: '???', weight: 2}
  prompt_key: responses_create_params.input
agent:
  environments:
    calendar: {name: nemo_gym, urls: ['http://127.0.0.1:8202']}
    workplace: {name: nemo_gym, urls: ['http://127.0.0.1:8203']}
  gateway: {port: 8100}
  max_context: 16384
  limit_reward: 0
rollout:
  prompts_per_step: 16
  group_size: 8
  max_tokens: 2048
run:
  dir: runs/mix
