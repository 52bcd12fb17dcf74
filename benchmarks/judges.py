"""Verdicts per second of a judge's fast mode, against generating each verdict with batched transformers.

    python benchmarks/judges.py --model HuggingFaceTB/SmolLM2-135M-Instruct --rollouts RUN/rollouts/step-*.jsonl
    python benchmarks/judges.py --shape qwen3-1.7b --groups 64    # random weights and words: no download

Both read the same prompts, by default from the quality rubric of examples/judges, and are timed from the text.
transformers gets the cheapest job there is: one greedy token, in batches of like length, at its best batch size.
The ways take turns, and each counts with its fastest pass.
"""

import argparse
import json
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import batched
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
import yaml
from torch.profiler import ProfilerActivity, profile
from transformers import AutoModelForCausalLM, AutoTokenizer
from workloads import SHAPES, WORKLOADS, build_model, build_tokenizer

from relax_core.config_parser import load_config
from relax_core.data.rows import Row
from relax_core.interfaces.reward import Reply
from relax_core.job import Job
from relax_core.modeling.cpu_linear import speed_up_linear_layers
from relax_core.modeling.forest import Forest
from relax_core.testing.tiny import CHATML

EXAMPLE = Path(__file__).parents[1] / "examples" / "judges" / "config.yaml"
type Group = tuple[str, list[str]]


def random_model(shape: str, folder: Path) -> str:
    if not (folder / "tokenizer.json").exists():
        build_model(shape, WORKLOADS["cpu"]).save_pretrained(folder)
        tokenizer = build_tokenizer(SHAPES[shape][-1], ("No", "Yes"))
        tokenizer.chat_template = CHATML
        tokenizer.save_pretrained(folder)
    return str(folder)


def random_groups(count: int) -> list[Group]:
    rng = random.Random(0)

    def words(least: int, most: int) -> str:
        return " ".join(f"t{rng.randrange(2, 16000)}" for _ in range(rng.randint(least, most)))

    return [(words(128, 384), [words(32, 160) for _ in range(8)]) for _ in range(count)]


def saved_groups(files: list[Path], count: int) -> list[Group]:
    """Without repeated replies, which the fast mode would judge only once."""
    records = [json.loads(line) for file in files for line in file.read_text().splitlines()][:count]
    return [(each["prompt"], list(dict.fromkeys(reply["text"] for reply in each["replies"]))) for each in records]


def fast(reward, groups: list[Group]) -> list[float]:
    """A call for each group, on threads, as in a run."""
    calls = [[Reply(Row(prompt), text, [], False, 0, 1) for text in texts] for prompt, texts in groups]
    with ThreadPoolExecutor(len(calls)) as threads:
        return [score["score"] for scores in threads.map(reward.score, calls) for score in scores]


def prompts_of(tokenizer, reward, groups: list[Group]) -> list[list[int]]:
    chats = [chat for prompt, texts in groups for chat in reward.chats(Row(prompt), [{"response": t} for t in texts])]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, enable_thinking=False)["input_ids"]


def generated(network, tokenizer, batch_size: int, reward, groups: list[Group]) -> list[str]:
    prompts, words = prompts_of(tokenizer, reward, groups), {}
    for batch in batched(sorted(range(len(prompts)), key=lambda index: len(prompts[index])), batch_size):
        inputs = tokenizer.pad({"input_ids": [prompts[index] for index in batch]}, return_tensors="pt")
        output = network.generate(**inputs.to(network.device), max_new_tokens=1, do_sample=False)
        words |= zip(batch, tokenizer.batch_decode(output[:, -1:]), strict=True)
    return [words[index].strip().capitalize() for index in range(len(prompts))]


def gpu_profile(reward, groups: list[Group]) -> dict:
    """What a pass takes beyond `kernel_ms` is the host's."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        fast(reward, groups)
    kernels = sorted(((each.self_device_time_total / 1e3, each.key) for each in profiler.key_averages()), reverse=True)
    slowest = [f"{ms:.0f} ms {name[:48]}" for ms, name in kernels[:6]]
    return {"kernel_ms": round(sum(ms for ms, _ in kernels)), "slowest": slowest}


def report(**figures) -> None:
    print(json.dumps(figures), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("overrides", nargs="*", help="such as run.deterministic=false")
    add("--model", help="a real judge, in place of --shape")
    add("--shape", choices=SHAPES, default="small")
    add("--keep", type=Path, help="a folder that keeps the random model for the next time")
    add("--rollouts", type=Path, nargs="+", help="a run's files of replies, in place of random words")
    add("--groups", type=int, default=8)
    add("--batch-sizes", type=int, nargs="+", default=[32, 128] if torch.cuda.is_available() else [8, 32])
    add("--repeats", type=int, default=3)
    add("--template", help="a question for Yes or No, in place of the example's")
    add("--same-kernels", action="store_true", help="give transformers our CPU linear layers too")
    args = parser.parse_args()

    scratch = tempfile.TemporaryDirectory()
    path = args.model or random_model(args.shape, (args.keep or Path(scratch.name)) / args.shape)
    groups = saved_groups(args.rollouts, args.groups) if args.rollouts else random_groups(args.groups)
    template = args.template or yaml.safe_load(EXAMPLE.read_text())["reward"]["parts"]["quality"]["template"]
    job, resources = Job(load_config(None, ["model.path=none", f"judges.timed.model={path}", *args.overrides])), {}
    reward = job.build("reward", "judge", {"template": template, "min_probability": 0}, key="reward")
    reward.prepare(job, resources)
    network = AutoModelForCausalLM.from_pretrained(path, dtype=job.dtype).to(job.device)
    if args.same_kernels:
        speed_up_linear_layers(network)
    tokenizer = AutoTokenizer.from_pretrained(path, padding_side="left")
    peers = {f"generate/{size}": partial(generated, network, tokenizer, size) for size in args.batch_sizes}
    prompts = [np.array(ids, np.int32) for ids in prompts_of(tokenizer, reward, groups)]
    report(verdicts=len(prompts), tokens=sum(map(len, prompts)), tokens_after_sharing=Forest.of(prompts).size)

    # On one CPU thread, the process's own time leaves out whatever else the machine is doing.
    clock = time.process_time if not job.on_gpu and torch.get_num_threads() == 1 else time.perf_counter
    passes, verdicts = [], {}
    with resources["judges.timed"].started():
        fast(reward, groups if job.on_gpu else groups[:1])
        for _ in range(args.repeats):
            passes.append(rates := {})
            for name, way in ({"fast": fast} | peers).items():
                started = clock()
                verdicts[name] = way(reward, groups)
                rates[name] = round(len(prompts) / (clock() - started), 2)
            report(clock=clock.__name__, verdicts_per_s=rates)
        best = {name: max(rates[name] for rates in passes) for name in verdicts}
        peer = max(peers, key=best.get)
        report(speedup=round(best["fast"] / best[peer], 2), fast_ms=round(1e3 * len(prompts) / best["fast"]))
        if job.on_gpu:
            report(**gpu_profile(reward, groups))
    if args.model:
        pairs = zip(verdicts["fast"], verdicts[peer], strict=True)
        agree = fmean(word == ("Yes" if score > 0.5 else "No") for score, word in pairs)
        report(agree=agree, generated={word: verdicts[peer].count(word) for word in sorted(set(verdicts[peer]))})


if __name__ == "__main__":
    main()
