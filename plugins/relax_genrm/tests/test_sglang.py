"""Judges and teachers on real SGLang servers, on the CPU."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from shlex import quote

import httpx2
import psutil
import pytest
import torch
from relax_genrm.judge import Sampling
from transformers import AutoModelForCausalLM

from relax_core.cli import main
from relax_core.serving.process import Process, Program
from relax_core.testing.tiny import tiny_tokenizer

ROOT = Path(__file__).parents[3]
SGLANG = ROOT / "scripts" / "sglang-cpu"
POOL = {"name": "sglang", "command": quote(str(SGLANG))}
PART = {"name": "judge", "template": "{prompt}{response}", "verdicts": [0, 1], "min_probability": 0}

pytestmark = pytest.mark.skipif(not (ROOT / ".sglang/installed.txt").exists(), reason="run scripts/install-sglang")
pytest.importorskip("relax_fsdp")


class ChatServer(Program):
    def __init__(self, path):
        self.path = path

    def invocation(self, host, port, folder):
        flags = ["--model-path", self.path, "--served-model-name", "safety", "--dtype", "float32"]
        private = {"SGLANG_HOST_IP": host, "GLOO_SOCKET_IFNAME": "lo"}
        private["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/rendezvous"
        return [str(SGLANG), *flags, "--skip-server-warmup", "--host", host, "--port", str(port)], private


def until(condition):
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def answers(process):
    assert not process.has_ended(), process.log_tail()
    try:
        return httpx2.get(f"{process.url}/v1/models").is_success
    except httpx2.TransportError:
        time.sleep(0.5)


def servers_of(path):
    """Those that this process started."""
    return [child for child in psutil.Process().children() if path in child.cmdline()]


def fond_of_verdicts(source, folder):
    """A chat API shows only the likeliest tokens, so the verdicts must be among them."""
    shutil.copytree(source, folder)
    network = AutoModelForCausalLM.from_pretrained(folder)
    optimizer, verdicts = torch.optim.Adam(network.parameters(), 0.02), tiny_tokenizer().encode("01")
    for ids in torch.randint(259, (12, 8, 120), generator=torch.Generator().manual_seed(0)):
        (-network(ids).logits.log_softmax(-1)[..., verdicts].mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
    network.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def require_own_scores(plain_probabilities):
    def check(run, paths):
        files = sorted(run.glob("rollouts/step-*.jsonl"))
        groups = [json.loads(line) for file in files for line in file.read_text().splitlines()]
        for group in groups:
            for reply in group["replies"]:
                prompt = f"{group['prompt']}<response>\n{reply['text']}\n</response>\nAnswer with only 0 or 1."
                for name, path in paths.items():
                    zero, one = plain_probabilities(path, prompt, "01")
                    assert reply["parts"][name] == pytest.approx(one / (zero + one), abs=1e-3)
        return groups

    return check


@pytest.mark.slow
def test_a_killed_engine_loses_no_score_and_disturbs_no_other(
    model, config_file, judging, require_own_scores, tmp_path, caplog
):
    """One judge is a pool that the run starts. The other is at a URL, behind SGLang's OpenAI routes."""
    paths = {"quality": model(1), "safety": fond_of_verdicts(model(2), tmp_path / "safety")}
    run, process = tmp_path / "run", Process(ChatServer(paths["safety"]))

    def kill_with_requests_in_flight():
        until(lambda: (run / "rollouts/step-000001.jsonl").exists())
        (keeper,) = servers_of(paths["quality"])
        for victim in (victims := keeper.children(recursive=True)):
            victim.suspend()
        time.sleep(2)
        for victim in victims:
            victim.kill()
        return len(list(run.glob("rollouts/step-*.jsonl")))

    try:
        until(lambda: answers(process))
        safety = {"model": "safety", "engine": {"name": "openai", "urls": [f"{process.url}/v1"]}}
        judges = {"quality": {"model": paths["quality"], "engine": POOL, "max_length": 256}, "safety": safety}
        config = config_file(judges=judges, reward={"parts": {name: PART | {"judge": name} for name in judges}})
        with ThreadPoolExecutor(1) as thread:
            steps_before = thread.submit(kill_with_requests_in_flight)
            assert main(["train", config, "run.steps=4"]) == 0
        assert steps_before.result() < 4
        assert len(require_own_scores(run, paths)) == 4 * 3
        assert "judges.quality.engine: a server is out of the pool" in caplog.text
        assert "judges.safety" not in caplog.text
        assert not servers_of(paths["quality"])

        chat, greedy = [{"role": "user", "content": "Well?"}], Sampling(temperature=0, max_new_tokens=4)
        local = {"model": paths["safety"], "sampling": {"max_new_tokens": 4}}
        remote, local = (judging(section, mode="generate") for section in (safety, local))
        assert remote.judge.generate([chat], greedy, 0) == local.judge.generate([chat], greedy, 0)
    finally:
        process.kill()


@pytest.mark.long
def test_pools_of_unequal_size_and_a_colocated_judge(model, config_file, require_own_scores, tmp_path):
    """The teachers' log-probs are held against a run with the same teachers embedded."""
    rows = [{"prompt": f"{n}?", "data_source": "ab"[n % 2]} for n in range(6)]
    (tmp_path / "routed.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    sections = {"data": {"path": str(tmp_path / "routed.jsonl")}, "reward": PART}
    teachers = {"a": {"model": model(2), "sources": ["a"]}, "b": {"model": model(3)}}
    judge = {"model": model(1), "max_length": 256}
    embedded = config_file(teachers=teachers, judges={"only": judge}, **sections)
    assert main(["train", embedded, f"run.dir={tmp_path}/embedded"]) == 0
    teachers = {name: teachers[name] | {"engine": POOL, "gpus": gpus} for name, gpus in (("a", 2), ("b", 1))}
    pooled = config_file(teachers=teachers, judges={"only": judge | {"engine": POOL | {"colocated": True}}}, **sections)
    with ThreadPoolExecutor(1) as thread:

        def sizes():
            until(lambda: (tmp_path / "run/rollouts/step-000001.jsonl").exists())
            return [len(servers_of(model(seed))) for seed in (1, 2, 3)]

        seen = thread.submit(sizes)
        assert main(["train", pooled]) == 0
    assert seen.result() == [1, 2, 1]
    ours, theirs = (require_own_scores(tmp_path / name, {"judge": model(1)}) for name in ("run", "embedded"))
    for group, other in zip(ours, theirs, strict=True):
        for reply, expected in zip(group["replies"], other["replies"], strict=True):
            assert reply["kl"] == pytest.approx(expected["kl"], abs=1e-2)
