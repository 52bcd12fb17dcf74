# A vision-language model learns to zoom in. It is sized for one GPU.
#   python examples/agents/zoom.py runs/zoom-data
model: {path: Qwen/Qwen3-VL-2B-Instruct}
data: {path: runs/zoom-data/rows.jsonl}
agent:
  environments:
    python: {path: 'examples/agents/zoom.py:Zoom'}
  images: true
  max_turns: 4
  max_context: 4096
rollout: {max_tokens: 128}
eval: {holdout: 32}
run: {dir: runs/zoom, steps: 40}
