"""Ranks on a real cluster of two nodes."""

import fcntl
import signal
from pathlib import Path

import pytest

from relax_core.cli import main


def assert_as_if_alone(cluster, settings, tmp_path):
    cluster.relax("train", *settings, "launcher.name=local", f"run.dir={tmp_path}/alone").ends_with(0)
    assert main(["compare", f"{tmp_path}/run", f"{tmp_path}/alone"]) == 0


@pytest.mark.slow
def test_a_killed_rank_is_replaced_and_ctrl_c_saves(start_cluster, settings, held_in, tmp_path):
    cluster = start_cluster(1, 1)
    settings += ["run.ranks=2", "backend.replicas=2", "checkpoint.every=100"]
    with held_in(5) as in_last_step:
        with held_in(3) as is_reached:
            run = cluster.relax("train", *settings, XDG_CACHE_HOME=str(tmp_path))
            run.until(is_reached)
            ranks = cluster.ranks()
            assert cluster.node_of(ranks[0]) != cluster.node_of(ranks[1])
            assert [rank.environ()["CUDA_VISIBLE_DEVICES"] for rank in ranks.values()] == ["4", "4"]
            caches = {rank.environ()["TORCHINDUCTOR_CACHE_DIR"] for rank in ranks.values()}
            ranks[0].kill()
        run.until(in_last_step)
        caches |= {rank.environ()["TORCHINDUCTOR_CACHE_DIR"] for rank in cluster.ranks().values()}
        assert caches == {f"{tmp_path}/relax/compiled"}
        run.process.send_signal(signal.SIGINT)
        run.until(lambda: "Stopping after this step" in run.printed)
    printed = run.ends_with(128 + signal.SIGINT)
    assert printed.count("Starting the ranks again") == 1 and "Resuming after step 2" in printed
    assert "saved step 5" in printed
    # What is left is to write the model, which one process can do.
    assert main(["train", *settings, "launcher.name=local", "run.ranks=null", "backend.replicas=1"]) == 0
    assert_as_if_alone(cluster, settings, tmp_path)


@pytest.mark.long
def test_the_ranks_of_a_lost_node_move_to_one_that_joins(start_cluster, settings, held_in, tmp_path):
    cluster = start_cluster(0, 1, 1)
    settings += ["run.ranks=2", "backend.replicas=2"]
    with held_in(3) as is_reached:
        run = cluster.relax("train", *settings)
        run.until(is_reached)
        cluster.nodes.ask("remove", cluster.node_of(cluster.ranks()[0]))
    run.until(lambda: "Waiting up to" in run.printed)
    # A shared disk goes on holding the lock of a node that has died.
    with (tmp_path / "run" / ".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        cluster.nodes.ask("add", 1)
        run.until(lambda: "lock on run.dir" in run.printed)
        assert not cluster.ranks()
    printed = run.ends_with(0)
    assert "Lost the ranks on" in printed and "Resuming after step 2" in printed
    assert_as_if_alone(cluster, settings, tmp_path)


@pytest.mark.long
def test_a_killed_command_leaves_no_process_and_a_mistake_is_told_once(start_cluster, settings, held_in):
    cluster = start_cluster(1, 1)
    with held_in(1) as is_reached:
        run = cluster.relax("train", *settings, "run.ranks=2")
        run.until(is_reached)
        processes = [each for rank in cluster.ranks().values() for each in (rank, *rank.children(recursive=True))]
        assert len(processes) >= 4
        run.process.kill()
        cluster.assert_all_end(processes)
    printed = cluster.relax("train", *settings, "run.ranks=2", "data.path=absent.jsonl").ends_with(2)
    assert "again" not in printed and printed.count("absent.jsonl") == 1


@pytest.mark.slow
def test_a_run_that_cannot_work_starts_no_rank(start_cluster, settings, tmp_path):
    cluster = start_cluster(1, 1)
    printed = cluster.relax("train", *settings, "run.ranks=3", "launcher.wait=0").ends_with(2)
    assert "run.ranks is 3" in printed and "2 nodes with 1 free GPU" in printed
    # Each process finds another folder at this path, as each node would on a disk of its own.
    private = Path("/proc/self/cwd/run")
    assert "a disk that all nodes share" in cluster.relax("train", *settings, f"run.dir={private}").ends_with(2)
    assert "does not let Relax in" in cluster.relax("train", *settings, RAY_AUTH_TOKEN="other").ends_with(2)
    assert not (tmp_path / "run").exists()
