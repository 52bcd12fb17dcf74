"""Tokens per second that one data worker renders, tokenises and masks: python benchmarks/masks.py MODEL [DATA ...]"""

import argparse
import json
import os
import random
import time
import timeit
from pathlib import Path

from relax_core.config_parser import load_config
from relax_core.data.chat import encode_conversation, render
from relax_core.data.conversation import Conversation
from relax_core.data.examples import read_demonstration
from relax_core.data.tables import open_table
from relax_core.job import Job

WORDS = (Path(__file__).parents[1] / "README.md").read_text().split()


def made_up(exchanges: int, ending: str = "") -> list[Conversation]:
    """A thousand exchanges in all, of 30 and 100 words."""
    draw = random.Random(0)

    def turns() -> list[dict[str, str]]:
        sizes = [("user", 30), ("assistant", 100)] * exchanges
        return [{"role": role, "content": " ".join(draw.choices(WORDS, k=size)) + ending} for role, size in sizes]

    return [Conversation(turns()) for _ in range(1000 // exchanges)]


def rates(job: Job, rows: list[Conversation]) -> dict[str, int]:
    """Relax, and the tokenizer alone on the rendered text. Each is the best of five, in CPU time."""
    tokenizer = job.model.tokenizer
    texts = [render(tokenizer, row) for row in rows]

    def relax() -> int:
        encoded = (encode_conversation(job.dialect, tokenizer, row, chat_template=True) for row in rows)
        return sum(len(sample.ids) for samples in encoded for sample in samples)

    def tokenizer_alone() -> int:
        return sum(len(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]) for text in texts)

    return {
        run.__name__: round(run() / min(timeit.repeat(run, timer=time.process_time, number=1)))
        for run in (relax, tokenizer_alone)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", nargs="*")
    arguments = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    job = Job(load_config(None, [f"model.path={arguments.model}"]))
    workloads = {f"{exchanges} exchanges": made_up(exchanges) for exchanges in (1, 10, 100, 1000)}
    workloads["quoted delimiters"] = made_up(1, job.model.tokenizer.eos_token)
    for path in arguments.data:
        table = open_table(path)
        records = table.read(range(min(len(table), 1000)))
        workloads[Path(path).name] = [read_demonstration(row, job.config.data).conversations[0] for row in records]
    for name, rows in workloads.items():
        print(json.dumps({"rows": name, **rates(job, rows)}))


if __name__ == "__main__":
    main()
