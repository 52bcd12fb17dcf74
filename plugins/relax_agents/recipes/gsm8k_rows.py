"""Turns GSM8K's JSONL, on standard input, into rows for NeMo Gym's math server."""

import json
import sys

for row in map(json.loads, sys.stdin):
    prompt = [{"role": "user", "content": f"{row['question']}\n\nPut your final answer in \\boxed{{}}."}]
    answer = row["answer"].rpartition("####")[2].strip().replace(",", "")
    print(
        json.dumps(
            {"responses_create_params": {"input": prompt}, "question": row["question"], "expected_answer": answer}
        )
    )
