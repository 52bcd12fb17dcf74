"""The placement function, and the local launcher's use of it."""

import asyncio
import sys
from collections import Counter
from contextlib import AsyncExitStack
from itertools import combinations
from types import SimpleNamespace

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from relax_core import UserError
from relax_core.builtin.local import Local
from relax_core.cli import main
from relax_core.config import Config
from relax_core.interfaces.launcher import Demand
from relax_core.placement import NoRoom, Seat, place_ranks, place_servers, slots_of
from relax_core.serving.process import Program
from relax_core.serving.server import ServerError

# Names repeat from node to node, and are neither dense nor in order.
clusters = st.lists(st.lists(st.sampled_from("0123456789"), unique=True, max_size=8), min_size=1, max_size=4).map(
    lambda nodes: {f"node {number}": gpus for number, gpus in enumerate(nodes)}
)


def pools(sizes, colocated):
    pool = st.tuples(st.integers(1, 3), st.sampled_from(sizes), colocated)
    return st.lists(pool, max_size=3).map(lambda all: [Demand(f"pool {n}", *each) for n, each in enumerate(all)])


def devices(seats):
    return [(seat.node, gpu) for seat in seats for gpu in seat.gpus]


def fits(sizes, room):
    """By trying everything."""
    return not sizes or any(
        fits(sizes[1:], [*room[:node], free - sizes[0], *room[node + 1 :]])
        for node, free in enumerate(room)
        if free >= sizes[0]
    )


def test_a_small_server_leaves_a_whole_node_to_a_large_one():
    nodes = {name: list("01234567") for name in "ab"}
    judge, engine = Demand("judge", 1, 2), Demand("engine", 1, 8)
    trainers = place_ranks(nodes, 4)
    assert trainers == [Seat("a", tuple("0123"))]
    assert place_servers(nodes, trainers, {}, slots_of([judge, engine])) == {
        (judge, 0): Seat("a", tuple("45")),
        (engine, 0): Seat("b", tuple("01234567")),
    }


@settings(deadline=None)
@given(clusters, st.integers(1, 20))
def test_ranks_get_a_gpu_each_on_the_fewest_nodes(nodes, ranks):
    if sum(map(len, nodes.values())) < ranks:
        with pytest.raises(NoRoom, match=f"run.ranks is {ranks}"):
            place_ranks(nodes, ranks)
        return
    seats = place_ranks(nodes, ranks)
    assert len(set(devices(seats))) == len(devices(seats)) == ranks
    assert all(gpu in nodes[node] for node, gpu in devices(seats))
    assert all(sum(map(len, fewer)) < ranks for fewer in combinations(nodes.values(), len(seats) - 1))


@settings(deadline=None)
@given(clusters, st.integers(1, 10), pools([1, 2, 3, 4], st.booleans()), st.data())
def test_servers_get_whole_gpus_of_one_node_even_as_pools_grow(nodes, ranks, demands, data):
    ranks = min(ranks, sum(map(len, nodes.values())))
    trainers, seats = place_ranks(nodes, ranks), {}
    assume(trainers)
    extra = [(demand, demand.servers + index) for demand in demands for index in range(2)]
    for wanted in [slots_of(demands), *([slot] for slot in data.draw(st.permutations(extra)))]:
        try:
            new = place_servers(nodes, trainers, seats, wanted)
        except NoRoom:
            continue
        assert sorted(new, key=str) == sorted(wanted, key=str)
        seats |= new
    assert place_servers(nodes, trainers, seats, seats) == seats
    for (demand, _), seat in seats.items():
        assert len(set(seat.gpus)) == demand.gpus_each and set(seat.gpus) <= set(nodes[seat.node])
        assert not demand.colocated or set(devices([seat])) <= set(devices(trainers))
    apart = [seat for (demand, _), seat in seats.items() if not demand.colocated]
    each_pool = [[seat for (other, _), seat in seats.items() if other == demand] for demand in demands]
    for group in [[*trainers, *apart], *each_pool]:
        assert max(Counter(devices(group)).values(), default=1) == 1


@settings(deadline=None)
@given(clusters, pools([1, 2, 4, 8], st.just(False)))
def test_powers_of_two_find_room_whenever_there_is_any(nodes, demands):
    slots = slots_of(demands)
    sizes = sorted((demand.gpus_each for demand, _ in slots), reverse=True)
    if fits(sizes, list(map(len, nodes.values()))):
        assert len(place_servers(nodes, [], {}, slots)) == len(slots)
    else:
        with pytest.raises(NoRoom, match="on one node"):
            place_servers(nodes, [], {}, slots)


def test_colocated_pools_share_a_gpu_only_when_they_must():
    trainers = [Seat("a", tuple("45")), Seat("b", tuple("45"))]
    demands = [Demand("engine", 1, 2, colocated=True), Demand("judge", 3, colocated=True)]
    users = Counter(devices(place_servers({}, trainers, {}, slots_of(demands)).values()))
    assert sorted(users.values()) == [1, 1, 1, 2]


def job_of(*demands, ranks=1):
    return SimpleNamespace(config=Config(), planned_ranks=ranks, demands={demand.key: demand for demand in demands})


def test_the_local_plan_counts_among_the_visible_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "a,b,c,d,e,f,g")
    demands = [Demand("engine", 2, 2), Demand("judge", 1, devices=(3,)), Demand("teacher", 2, colocated=True)]
    assert Local().plan(job_of(*demands, Demand("shares", 2), ranks=2)) == [
        "engine: servers on GPUs c,e | f,g",
        "judge: servers on GPUs d",
        "teacher: servers on GPUs a | b, colocated",
    ]
    assert Local().plan(job_of(demands[2], ranks=0))[0].startswith("teacher: servers on GPUs a | b")
    with pytest.raises(UserError, match="engine: server 1 needs 2 GPUs"):
        Local().plan(job_of(*demands, ranks=3))
    with pytest.raises(UserError, match=r"judge\.gpus has 7"):
        Local().plan(job_of(Demand("judge", 1, devices=(7,))))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert Local().plan(job_of(Demand("engine", 2, 2))) == []


def test_the_ranks_must_fit_to_check_a_run_but_not_to_evaluate_it(monkeypatch, run_settings, capsys):
    monkeypatch.setattr("relax_core.builtin.local._gpu_count", lambda: 1)
    assert main(["check", *run_settings, "run.ranks=8"]) == 2
    assert "run.ranks is 8, but this machine has 1 GPU." in capsys.readouterr().err
    assert main(["eval", *run_settings, "run.ranks=8"]) == 0


class ShowsGpus(Program):
    def invocation(self, host, port, folder):
        return [sys.executable, "-ISc", "import os; print(os.environ['CUDA_VISIBLE_DEVICES'])"], {}


def test_local_servers_from_scaling_out_take_and_leave_free_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "a,b,c")
    launcher, job = Local(), job_of(demand := Demand("engine", 1, 1))

    async def gpus_of(*indices):
        async with AsyncExitStack() as stack:
            servers = [await stack.enter_async_context(launcher.running(job, demand, i, ShowsGpus())) for i in indices]
            while not all([await server.has_ended() for server in servers]):
                await asyncio.sleep(0.02)
            return [(await server.log_tail()).split()[0] for server in servers]

    assert asyncio.run(gpus_of(1, 0)) == ["c", "b"]
    with pytest.raises(ServerError, match="server 3 needs 1 GPU"):
        asyncio.run(gpus_of(2, 3))
