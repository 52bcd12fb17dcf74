"""Verdicts per second of a judge's fast mode, against generating each verdict with batched transformers.

    python benchmarks/judges.py --model HuggingFaceTB/SmolLM2-135M-Instruct --rollouts RUN/rollouts/step-*.jsonl
    python benchmarks/judges.py --shape qwen3-1.7b --groups 64    # random weights and words: no download

Both read the same prompts, by default from the quality rubric of examples/judges, and are timed from the text.
transformers gets the cheapest job there is: one greedy token, in batches of like length, at its best batch size.
"""

import argparse
import json
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean, median

import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer
from workloads import SHAPES, WORKLOADS, build_model, build_tokenizer

from relax_core.config_parser import load_config
from relax_core.data.rows import Row
from relax_core.interfaces.reward import Reply
from relax_core.job import Job
from relax_core.modeling.cpu_linear import speed_up_linear_layers
from relax_core.testing.tiny import CHATML

EXAMPLE = Path(__file__).parents[1] / "examples" / "judges" / "config.yaml"
Group = tuple[str, list[str]]


def random_model(shape: str, folder: str) -> str:
    build_model(shape, WORKLOADS["cpu"]).save_pretrained(folder)
    tokenizer = build_tokenizer(SHAPES[shape][-1], ("No", "Yes"))
    tokenizer.chat_template = CHATML
    tokenizer.save_pretrained(folder)
    return folder


def random_groups(count: int) -> list[Group]:
    rng = random.Random(0)

    def words(least: int, most: int) -> str:
        return " ".join(f"t{rng.randrange(2, 16000)}" for _ in range(rng.randint(least, most)))

    return [(words(128, 384), [words(32, 160) for _ in range(8)]) for _ in range(count)]


def saved_groups(files: list[Path], count: int) -> list[Group]:
    records = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    return [(record["prompt"], [reply["text"] for reply in record["replies"]]) for record in records[:count]]


def fast(reward, groups: list[Group]) -> list[float]:
    """A call for each group, on threads, as in a run."""
    calls = [[Reply(Row(prompt), text, [], False, 0, 1) for text in texts] for prompt, texts in groups]
    with ThreadPoolExecutor(len(calls)) as threads:
        return [score["score"] for scores in threads.map(reward.score, calls) for score in scores]


def generated(network, tokenizer, batch_size: int, reward, groups: list[Group]) -> list[str]:
    chats = [chat for prompt, texts in groups for chat in reward.chats(Row(prompt), [{"response": t} for t in texts])]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, enable_thinking=False)["input_ids"]
    order, words = sorted(range(len(prompts)), key=lambda index: len(prompts[index])), {}
    for start in range(0, len(order), batch_size):
        batch = order[start : start + batch_size]
        inputs = tokenizer.pad({"input_ids": [prompts[index] for index in batch]}, return_tensors="pt")
        output = network.generate(**inputs.to(network.device), max_new_tokens=1, do_sample=False)
        words |= zip(batch, tokenizer.batch_decode(output[:, -1:]), strict=True)
    return [words[index].strip().capitalize() for index in range(len(prompts))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", help="a real judge, in place of --shape")
    parser.add_argument("--shape", choices=SHAPES, default="small")
    parser.add_argument("--rollouts", type=Path, nargs="+", help="a run's files of replies, in place of random words")
    parser.add_argument("--groups", type=int, default=8)
    parser.add_argument(
        "--batch-sizes", type=int, nargs="+", default=[32, 128] if torch.cuda.is_available() else [8, 32]
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--template", help="a question for Yes or No, in place of the example's")
    parser.add_argument("--same-kernels", action="store_true", help="give transformers our CPU linear layers too")
    args = parser.parse_args()

    scratch = tempfile.TemporaryDirectory()
    path = args.model or random_model(args.shape, scratch.name)
    groups = saved_groups(args.rollouts, args.groups) if args.rollouts else random_groups(args.groups)
    template = args.template or yaml.safe_load(EXAMPLE.read_text())["reward"]["parts"]["quality"]["template"]
    job, resources = Job(load_config(None, ["model.path=none", f"judges.timed.model={path}"])), {}
    reward = job.build("reward", "judge", {"template": template, "min_probability": 0}, key="reward")
    reward.prepare(job, resources)
    network = AutoModelForCausalLM.from_pretrained(path, dtype=job.dtype).to(job.device)
    if args.same_kernels:
        speed_up_linear_layers(network)
    tokenizer = AutoTokenizer.from_pretrained(path, padding_side="left")
    ways = {"fast": fast} | {
        f"generate/{size}": partial(generated, network, tokenizer, size) for size in args.batch_sizes
    }

    # On one CPU thread, the process's own time leaves out whatever else the machine is doing.
    clock = time.process_time if not job.on_gpu and torch.get_num_threads() == 1 else time.perf_counter
    seconds, verdicts = {name: [] for name in ways}, {}
    with resources["judges.timed"].started():
        for way in ways.values():
            way(reward, groups if job.on_gpu else groups[:1])
        for _ in range(args.repeats):
            for name, way in ways.items():
                started = clock()
                verdicts[name] = way(reward, groups)
                seconds[name].append(clock() - started)

    rates = {name: len(verdicts[name]) / median(times) for name, times in seconds.items()}
    best = max(list(rates)[1:], key=rates.get)
    figures = {
        "verdicts": len(verdicts["fast"]),
        "clock": clock.__name__,
        "speedup": round(rates["fast"] / rates[best], 2),
    }
    figures["verdicts_per_s"] = {name: round(rate, 2) for name, rate in rates.items()}
    if args.model:
        pairs = list(zip(verdicts["fast"], verdicts[best], strict=True))
        figures["agree"] = fmean(word == ("Yes" if score > 0.5 else "No") for score, word in pairs)
        figures["generated"] = {word: verdicts[best].count(word) for word in sorted(set(verdicts[best]))}
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
