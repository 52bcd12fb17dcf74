"""What does not fit, or cannot be read or written, gives a clear error and costs nothing that was saved."""

import json
import os
import resource
import shutil

import pytest

from relax_core.checkpoints.identity import model_hash
from relax_core.config_parser import load_config
from relax_core.job import Job
from relax_core.run_folder import RunFolder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def flip_last_bit(path):
    """It keeps the file's size and time."""
    data, status = path.read_bytes(), path.stat()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.fixture
def run(relax, sft, tmp_path):
    """Two of the four steps."""
    relax("train", *sft, "run.steps=2")
    return tmp_path / "run"


def test_other_settings_are_refused_by_name_unless_accepted(relax, sft, rl, run):
    before, changes = contents(run), ["optim.lr=0.5", "run.seed=1"]
    printed = relax("train", *sft, *changes, code=2)
    assert "optim.lr: was 0.01, is 0.5" in printed and "run.seed: was 0, is 1" in printed
    assert "run.seed" in relax("train", *sft, *changes, "checkpoint.accept=[optim.lr]", code=2)
    assert "same tensors" in relax("train", *sft, "model.lora.rank=2", "checkpoint.accept=[model.lora.rank]", code=2)
    assert "another task" in relax("train", *rl, "checkpoint.accept=[task.name]", code=2)
    assert contents(run) == before
    relax("train", *sft, "optim.lr=0.5", "checkpoint.accept=[optim.lr]")
    assert [json.loads(line)["lr"] for line in (run / "metrics.jsonl").open()] == [0.01, 0.01, 0.5, 0.5]


def test_harmless_settings_and_moved_files_are_allowed(relax, sft, run, tiny, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "elsewhere")
    (model / "README.md").write_text("Notes.")
    data = shutil.move(tmp_path / "pairs.jsonl", model / "renamed.jsonl")
    moved = [f"model.path={model}", f"data.path={data}", f"run.dir={shutil.move(run, tmp_path / 'moved')}"]
    harmless = ["eval.every=1", "checkpoint.every=3", "task.workers=1", "backend.micro_batch_tokens=64"]
    assert "Resuming after step 2" in relax("train", *sft, *moved, *harmless)


def test_a_changed_base_model_or_data_file_is_refused(relax, sft, tiny, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "base")
    command = ["train", *sft, f"model.path={model}"]
    relax(*command, "run.steps=2")
    before = contents(tmp_path / "run")
    flip_last_bit(model / "model.safetensors")
    assert "not the base model" in relax(*command, "checkpoint.accept=[model.path]", code=2)
    flip_last_bit(model / "model.safetensors")
    data = tmp_path / "pairs.jsonl"
    data.write_text(data.read_text().replace("plus", "less"))
    assert f"data.path: the content of {data} has changed" in relax(*command, code=2)
    assert contents(tmp_path / "run") == before


def test_a_reward_may_be_corrected_in_place_but_not_swapped(relax, rl, tmp_path):
    relax("train", *rl, "run.steps=1")
    assert "reward.name" in relax("train", *rl, f"reward.name={tmp_path}/odd.py:share", code=2)
    with (tmp_path / "gated.py").open("a") as reward:
        reward.write("# Corrected.\n")
    assert "finished run with other settings. reward.name" in relax("train", *rl, "run.steps=1", code=2)
    assert "Going on with a change to reward.name" in relax("train", *rl, "run.steps=2")


def test_every_shard_of_a_base_model_counts(tiny, tmp_path):
    from transformers import AutoModelForCausalLM

    AutoModelForCausalLM.from_pretrained(tiny()).save_pretrained(tmp_path, max_shard_size="40KB")
    before = model_hash(str(tmp_path))
    flip_last_bit(max(tmp_path.glob("model-*.safetensors")))
    assert model_hash(str(tmp_path)) != before


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("rank-00000.safetensors", lambda path: os.truncate(path, 1000), "has 1000 bytes"),
        ("rank-00000.safetensors", flip_last_bit, "does not match its checksum"),
        ("state.json", os.remove, "state.json: No such file"),
        ("manifest.json", lambda path: os.truncate(path, 20), "manifest.json does not describe it"),
    ],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(relax, sft, run, name, damage, cause, tmp_path):
    damage(run / "checkpoints" / "step-000002" / name)
    printed = relax("train", *sft)
    assert cause in printed and "Falling back to step 1" in printed
    assert (run / "checkpoints" / "step-000002.damaged").is_dir()
    relax("train", *sft, f"run.dir={tmp_path}/unbroken")
    relax("compare", run, tmp_path / "unbroken")


def test_with_nothing_to_restore_a_run_does_not_start_afresh(relax, sft, run):
    manifest = run / "checkpoints/step-000002/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    assert "has format 99" in relax("train", *sft, code=2)
    for manifest in run.glob("checkpoints/*/manifest.json"):
        manifest.unlink()
    before = contents(run)
    assert "No checkpoint can be restored" in relax("train", *sft, code=2)
    assert contents(run) == before
    shutil.rmtree(run / "checkpoints")
    assert "no checkpoint" in relax("train", *sft, code=2)
    (run / "status.json").unlink()
    assert "no checkpoint" in relax("train", *sft, code=2)
    assert len((run / "metrics.jsonl").read_text().splitlines()) == 2


def test_a_disk_with_no_room_for_a_checkpoint_keeps_the_last_one(relax, sft, run, tmp_path):
    command, before = ["train", *sft, "checkpoint.keep=1"], contents(run / "checkpoints" / "step-000002")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        printed = relax(*command, code=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Cannot write step 3" in printed and "File too large" in printed
    assert contents(run / "checkpoints") == before
    relax(*command)
    relax(*command, f"run.dir={tmp_path}/unbroken")
    relax("compare", run, tmp_path / "unbroken")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_disk_with_no_room_at_all_is_named(relax, sft, run):
    (run / ".status.json.0").symlink_to("/dev/full")
    assert "No space left on device" in relax("train", *sft, code=1)
    assert "Resuming after step 2" in relax("train", *sft)


def test_rotation_deletes_only_what_relax_wrote(relax, sft, run):
    checkpoints = run / "checkpoints"
    shutil.copytree(checkpoints / "step-000001", checkpoints / "best")
    (checkpoints / "step-000000").symlink_to("best")
    (checkpoints / "step-000099").mkdir()
    (checkpoints / "step-000001" / "notes.txt").write_text("mine")
    best = contents(checkpoints / "best")
    relax("train", *sft)
    assert contents(checkpoints / "best") == best
    assert os.listdir(checkpoints / "step-000001") == ["notes.txt"]
    assert sorted(os.listdir(checkpoints)) == ["best", *(f"step-{step:06d}" for step in (0, 1, 3, 4, 99))]


@pytest.mark.parametrize("killed", [False, True], ids=["at rest", "killed between the renames"])
def test_a_new_model_keeps_the_files_that_the_user_put_beside_the_old(relax, sft, run, killed):
    (run / "model" / "gguf").mkdir()
    for name in ("README.md", "gguf/q4.gguf"):
        (run / "model" / name).write_text("mine")
    before = contents(run / "model")
    if killed:
        (run / "model").rename(run / ".model.replaced")
    relax("train", *sft)
    after = contents(run / "model")
    assert after.keys() == before.keys() and not (run / ".model.replaced").exists()
    assert [path.name for path in after if after[path] != before[path]] == ["model.safetensors"]


def test_a_run_that_is_being_taken_further_is_not_measured_by_its_old_model(relax, rl, tmp_path):
    relax("train", *rl, "run.steps=1")
    (tmp_path / "fail-3").touch()
    relax("train", *rl, "checkpoint.every=1", code=1)
    (tmp_path / "fail-3").unlink()
    assert "relax export" in relax("eval", tmp_path / "run", code=2)
    assert "step 2" in relax("export", tmp_path / "run", tmp_path / "out")
    assert "reward/mean" in relax("eval", tmp_path / "run", f"model.path={tmp_path}/out")


def test_a_second_run_in_the_folder_is_refused(relax, sft):
    with RunFolder(Job(load_config(None, sft)), print):
        assert "another run is using" in relax("train", *sft, code=2)
    relax("train", *sft, "run.steps=1")


def test_weights_that_do_not_load_leave_the_folder_free(relax, sft, tiny, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "broken")
    (model / "model.safetensors").write_bytes(b"not weights")
    relax("train", *sft, f"model.path={model}", code=2)
    relax("train", *sft, "run.steps=1", "optim.lr=0.5")
