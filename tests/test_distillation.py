import json
import string

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from relax_core.cli import main
from relax_core.testing.tiny import tiny_tokenizer, write_tiny_model

ALPHABETS = {"digits": string.digits, "letters": string.ascii_lowercase[:10]}
PROMPTS = {"digits": "count {}", "letters": "SPELL {}"}


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def prompt_ids(prompt):
    chat = [{"role": "user", "content": prompt}]
    return tiny_tokenizer().apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


@pytest.fixture(scope="module")
def teachers(tmp_path_factory):
    """Whatever it is asked, one answers in digits and the other in letters. Neither has the student's shape."""
    folders = {}
    for seed, (name, alphabet) in enumerate(ALPHABETS.items(), 1):
        folder = folders[name] = write_tiny_model(tmp_path_factory.mktemp(name), "qwen3", seed=seed, vocab_size=264)
        network, generator = load(folder), torch.Generator().manual_seed(seed)
        wanted = torch.tensor(tiny_tokenizer().encode(alphabet))
        optimizer = torch.optim.Adam(network.parameters(), 0.02)
        for _ in range(20):
            logits = network(torch.randint(259, (8, 40), generator=generator)).logits
            (-logits.log_softmax(-1)[..., wanted].mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
        network.save_pretrained(folder)
    return folders


@pytest.fixture
def routed(teachers, tmp_path):
    """Rows of two sources, each with its teacher. The second takes what is left."""
    rows = [{"prompt": form.format(n), "data_source": name} for name, form in PROMPTS.items() for n in range(10, 40)]
    (tmp_path / "routed.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    models = [f"teachers.{name}.model={folder}" for name, folder in teachers.items()]
    return [f"data.path={tmp_path}/routed.jsonl", *models, "teachers.digits.sources=[digits]"]


@pytest.fixture
def alone(run_settings):
    run_settings[:] = [setting for setting in run_settings if not setting.startswith("reward.name")]


@torch.no_grad()
def exact_divergence(student, teacher, prompts):
    """The reverse KL over the whole vocabulary, along replies that transformers samples from the student."""
    torch.manual_seed(0)
    ids = torch.tensor([prompt_ids(prompt) for prompt in prompts])
    whole = student.generate(ids, do_sample=True, top_k=0, max_new_tokens=6, eos_token_id=None)[:, :-1]
    ours, theirs = (each(whole).logits[:, ids.shape[1] - 1 :, :259].log_softmax(-1) for each in (student, teacher))
    return (ours.exp() * (ours - theirs)).sum(-1).mean().item()


@pytest.mark.slow
def test_each_route_moves_to_its_own_teacher(alone, train, routed, teachers, tiny):
    sizes = ["rollout.group_size=1", "rollout.prompts_per_step=32", "run.steps=45", "eval.every=100"]
    run = train(*routed, *sizes, "eval.holdout=16")
    assert "reward/mean" not in run.metrics[0]
    first, last = run.lines("eval.jsonl")
    start, trained = load(tiny()), load(run.folder / "model")
    for name, other in zip(ALPHABETS, reversed(ALPHABETS), strict=True):
        unseen = [PROMPTS[name].format(n) for n in range(40, 100)]
        before, after = (exact_divergence(student, load(teachers[name]), unseen) for student in (start, trained))
        to_the_other = exact_divergence(trained, load(teachers[other]), unseen)
        print(f"{name}: {before:.2f} -> {after:.2f}; to the other teacher {to_the_other:.2f}")
        assert after < min(before, to_the_other) / 3
        assert first[f"teacher_kl/{name}"] == pytest.approx(before, rel=0.25)
        assert last[f"teacher_kl/{name}"] < before / 3


@pytest.mark.slow
def test_the_gradient_is_that_of_the_reward_less_the_weighted_kl(train, routed, teachers, tiny):
    run = train(
        *routed, "teachers.letters.weight=0.25", "estimator.name=dr_grpo", "run.steps=1", "rollout.prompts_per_step=8"
    )
    student, loss, log_ratios = load(tiny()), 0, {name: [] for name in teachers}
    for group in run.groups(1):
        prompt, name = prompt_ids(group["prompt"]), group["source"]
        baseline = sum(reply["reward"] for reply in group["replies"]) / len(group["replies"])
        for reply in group["replies"]:
            ids, targets = torch.tensor([prompt + reply["ids"][:-1]]), torch.tensor(reply["ids"])[:, None]
            ours, theirs = (
                each(ids).logits[0, len(prompt) - 1 :, :259].log_softmax(-1).gather(1, targets)[:, 0]
                for each in (student, load(teachers[name]))
            )
            log_ratio = (ours - theirs).detach()
            log_ratios[name] += log_ratio.tolist()
            loss -= ((reply["reward"] - baseline - (0.25 if name == "letters" else 1) * log_ratio) * ours).sum()
    (loss / run.metrics[0]["tokens/reply"]).backward()
    norm = torch.cat([parameter.grad.flatten() for parameter in student.parameters()]).norm().item()
    assert run.metrics[0]["grad_norm"] == pytest.approx(norm, rel=1e-3)
    for name, values in log_ratios.items():
        assert run.metrics[0][f"teacher_kl/{name}"] == pytest.approx(sum(values) / len(values), abs=1e-3)


@pytest.mark.slow
def test_a_run_that_is_taken_further_equals_an_unbroken_one(alone, train, routed):
    whole, broken = train(*routed), train(*routed, "run.steps=2")
    assert main(["train", str(broken.folder / "config.yaml"), "run.steps=3"]) == 0
    assert main(["compare", str(whole.folder), str(broken.folder)]) == 0


def test_mistakes_are_refused_before_weights_load(alone, run_settings, routed, tiny, tmp_path, capsys):
    foreign = write_tiny_model(tmp_path / "foreign")
    spec = json.loads((foreign / "tokenizer.json").read_text())
    vocabulary = spec["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (foreign / "tokenizer.json").write_text(json.dumps(spec))
    assert len(AutoTokenizer.from_pretrained(foreign)) == len(tiny_tokenizer())
    pool = "teachers.digits.engine={name: sglang, command: 'true', gpus_each: 2}"
    for mistake, message in {
        f"teachers.digits.model={foreign}": "teachers.digits.model has another vocabulary than model.path",
        f"teachers.digits.model={tiny(vocab_size=200)}": "predicts only 200",
        f"teachers.digits.model={tiny(max_position_embeddings=16)}": "its model's context is 16",
        "teachers.digits.model=/nowhere": "teachers.digits.model: /nowhere does not exist",
        "teachers.digits.sources=[]": "both have no `sources`",
        "teachers.letters.sources=[digits]": "both list 'digits'",
        "teachers.letters.sources=[leters]": "row 31: no teacher takes this row",
        "teachers.letters.weight=0": "teachers.letters.weight must be above 0",
        f"{pool}|teachers.digits.gpus=3": "does not divide into servers of 2 GPUs",
        "filter.name=dynamic": "only teachers",
    }.items():
        assert main(["check", *run_settings, *routed, *mistake.split("|")]) == 2, mistake
        assert message in capsys.readouterr().err


def test_a_source_that_no_row_has_is_pointed_out(alone, run_settings, routed, caplog):
    assert main(["check", *run_settings, *routed, "teachers.digits.sources=[digit]"]) == 0
    assert "teachers.digits.sources: no row has the source 'digit'. Did you mean digits?" in caplog.text


def test_a_supervised_task_does_not_ignore_a_teacher(routed, tiny, capsys):
    assert main(["check", "task.name=sft", f"model.path={tiny()}", *routed]) == 2
    assert "teachers.digits is for task.name=rl" in capsys.readouterr().err
