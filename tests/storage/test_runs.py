import os
import shutil
import subprocess
import sys

import pytest

from relax_core import UserError
from relax_core.cli import main
from relax_core.errors import RunError
from relax_core.storage.mirror import Mirror
from relax_core.storage.runs import readable_run

pytestmark = pytest.mark.slow  # A new server takes fifteen seconds to accept writes freely.

STEP = "checkpoints/step-00000{}/{}"
CHECKPOINT_FILES = ("manifest.json", "rank-00000.safetensors", "state.json")


def stored(files, url):
    return {path.partition(f"{url[5:]}/")[2]: files.cat_file(path) for path in files.find(url)}


def local(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def checkpoint(step):
    return {STEP.format(step, name): f"{step}{name}".encode() for name in CHECKPOINT_FILES}


def opened(url, written=None):
    mirror = Mirror(url)
    mirror.path.mkdir(parents=True, exist_ok=True)
    mirror.pull()
    for name, content in (written or {}).items():
        (mirror.path / name).parent.mkdir(parents=True, exist_ok=True)
        (mirror.path / name).write_bytes(content)
    return mirror


@pytest.fixture
def on_s3(files, url, tiny, tmp_path, run_settings):
    """Settings with the model, the data and the run on the server."""
    files.put(f"{tiny()}/", f"{url}/base/", recursive=True)
    files.put_file(tmp_path / "rows.jsonl", f"{url}/rows.jsonl")
    return [*run_settings, f"model.path={url}/base", f"data.path={url}/*.jsonl", f"run.dir={url}/run"]


@pytest.fixture
def outage(files, monkeypatch):
    """Makes the upload of any file whose name is in the set fail, as a lost connection would."""
    failing, put_file = set(), type(files)._put_file

    async def put_or_fail(self, source, target, **kwargs):
        if any(target.endswith(name) for name in failing):
            raise ConnectionResetError
        return await put_file(self, source, target, **kwargs)

    monkeypatch.setattr(type(files), "_put_file", put_or_fail)
    return failing


def test_a_run_whose_node_is_lost_ends_like_an_unbroken_one(on_s3, outage, server, files, url, train, tmp_path, capsys):
    unbroken = train("run.steps=4", f"data.path={url}/rows.jsonl")
    command = ["train", *on_s3, "run.steps=4", "checkpoint.every=1", "checkpoint.keep=1"]
    outage.add(STEP.format(3, "state.json"))
    assert main(command) == 1
    assert "Cannot upload" in capsys.readouterr().err
    outage.clear()
    shutil.rmtree(tmp_path / "cache")
    assert main(["export", f"{url}/run", str(tmp_path / "early")]) == 0
    assert "checkpoint of step 2" in capsys.readouterr().out

    assert main(command) == 0
    assert "Resuming after step 2" in "".join(capsys.readouterr())
    run = stored(files, f"{url}/run")
    assert {name for name in run if name.startswith("checkpoints")} == checkpoint(4).keys()
    assert not any(secret.encode() in content for content in run.values() for secret in (server.key, server.secret))
    assert main(["compare", f"{url}/run", str(unbroken.folder)]) == 0

    assert main(["export", f"{url}/run", str(tmp_path / "out")]) == 0
    assert local(tmp_path / "out") == local(unbroken.folder / "model")
    assert main(["eval", f"{url}/run", f"eval.path={url}/rows.jsonl@[:2]"]) == 0


def test_two_ranks_share_a_run_on_s3(on_s3, files, url):
    command = [sys.executable, "-m", "relax_core", "train", *on_s3, "run.ranks=2"]
    subprocess.run(command, check=True, timeout=300, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert {STEP.format(3, "rank-00001.safetensors"), "model/model.safetensors"} <= stored(files, f"{url}/run").keys()


def test_ranks_that_do_not_share_the_working_folder_are_refused(on_s3):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    apart = ["--no-python", "sh", "-c", 'XDG_CACHE_HOME="$XDG_CACHE_HOME/$RANK" exec "$@"', "sh"]
    command = [*launcher, "--nproc-per-node=2", *apart, sys.executable, "-m", "relax_core", "train", *on_s3]
    result = subprocess.run(command, capture_output=True, timeout=300, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert result.returncode and b"not every rank sees" in result.stderr


@pytest.mark.parametrize("failing", CHECKPOINT_FILES)
def test_a_checkpoint_counts_only_once_all_of_it_is_uploaded(files, url, outage, failing):
    first = {"status.json": b"saved"} | checkpoint(1)
    opened(url, first).push()
    outage.add(failing)
    with pytest.raises(RunError, match="Cannot upload"):
        opened(url, checkpoint(2)).push()
    assert STEP.format(2, "manifest.json") not in stored(files, url)
    assert local(readable_run(url)) == first

    outage.clear()
    opened(url).push()
    assert stored(files, url) == first | checkpoint(2)


def test_rotation_deletes_only_the_runs_own_files(files, url):
    mine = {"notes.txt": b"mine", STEP.format(1, "notes.txt"): b"mine"}
    files.pipe({f"{url}/{name}": content for name, content in mine.items()})
    (mirror := opened(url, {"status.json": b"saved"} | checkpoint(1) | checkpoint(2))).push()
    shutil.rmtree(mirror.path / "checkpoints/step-000001")
    mirror.push()
    assert stored(files, url) == {"status.json": b"saved"} | checkpoint(2) | mine


def test_a_damaged_local_checkpoint_is_downloaded_again(url):
    run = {"status.json": b"saved"} | checkpoint(1)
    opened(url, run).push()
    opened(url, {STEP.format(1, "state.json"): b""})
    assert local(opened(url).path) == run


def test_a_run_that_another_node_took_over_stops_and_later_follows_it(files, url, tmp_path, monkeypatch):
    (first := opened(url, {"status.json": b"saved"} | checkpoint(1))).push()
    with monkeypatch.context() as other_node:
        other_node.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
        opened(url, checkpoint(2)).push()
    theirs = stored(files, url)
    with pytest.raises(RunError, match="Another run has written"):
        first.push()
    assert local(opened(url).path) == stored(files, url) == theirs


def test_emptying_the_folder_on_s3_starts_afresh(files, url):
    opened(url, {"status.json": b"saved"} | checkpoint(1)).push()
    files.rm(files.find(url))
    assert not local(opened(url).path)


def test_a_folder_with_somebody_elses_model_is_refused(files, url):
    files.pipe(f"{url}/model/weights.safetensors", b"mine")
    with pytest.raises(UserError, match="Choose another folder"):
        opened(url)
