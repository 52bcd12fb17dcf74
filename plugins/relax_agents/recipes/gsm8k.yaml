# Start gym/servers.yaml first. gsm8k_rows.py writes the rows.
model:
  path: Qwen/Qwen3-4B-Instruct-2507
data:
  path: ???
  prompt_key: responses_create_params.input
agent:
  environments:
    gsm8k: {name: nemo_gym, urls: ['http://127.0.0.1:8201']}
  gateway: {port: 8100}
  max_context: 2048
rollout:
  prompts_per_step: 16
  group_size: 8
  max_tokens: 1024
run:
  dir: runs/gsm8k
