"""The routes that scale a pool, and its autoscaler, on plain HTTP servers in this process."""

import asyncio
from contextlib import asynccontextmanager

import aiohttp
import pytest
from aiohttp import web

from relax_core.serving import pool as pools
from relax_core.serving import scaling
from relax_core.serving.control import Control
from relax_core.serving.pool import Pool, Steward
from relax_core.serving.process import LOOPBACK, free_port
from relax_core.serving.roster import Mirror, Roster
from relax_core.serving.scaling import Scaler
from relax_core.serving.server import Server, ServerError
from relax_core.serving.sources import Attached


class Site:
    """A source of servers whose /work answers once it is let through, or interrupted."""

    def __init__(self, cluster):
        self.cluster, self.leaving = cluster, False

    @asynccontextmanager
    async def server(self):
        await self.cluster.may_start.wait()
        if self.cluster.is_full:
            raise ServerError("No GPU is free.")
        server = Server(f"http://{LOOPBACK}:{(port := free_port(LOOPBACK))}", "")
        server.site, self.stop = self, asyncio.Event()
        await (runner := web.ServerRunner(web.Server(self.answer), shutdown_timeout=0.01)).setup()
        await web.TCPSite(runner, LOOPBACK, port).start()
        try:
            yield server
        finally:
            await server.close()
            await runner.cleanup()

    async def answer(self, request):
        while request.path == "/work" and not (self.cluster.may_finish.is_set() or self.stop.is_set()):
            await asyncio.sleep(0.005)
        return web.json_response("interrupted" if self.stop.is_set() else "finished")


class Cluster(Steward):
    def __init__(self):
        self.may_start, self.may_finish = asyncio.Event(), asyncio.Event()
        self.may_start.set()
        self.is_full, self.queued, self.version, self.versions = False, 0, 0, {}

    async def probe(self, server):
        await server.get("/", 5)
        server.queued, server.leaving = self.queued, hasattr(server, "site") and server.site.leaving

    async def equip(self, crew):
        self.versions |= dict.fromkeys(crew.servers, self.version)

    async def interrupt(self, server):
        server.site.stop.set()

    async def __aenter__(self):
        self.pool = Pool("engine", self, 5)
        await self.pool.start([Site(self)])
        self.scaler = Scaler(self.pool, lambda index: Site(self), lambda url: Attached(url, "", "/"))
        self.control = Control(self.scaler, "key", lambda: self.version)
        await self.control.open(LOOPBACK, port := free_port(LOOPBACK))
        self.client = aiohttp.ClientSession(f"http://{LOOPBACK}:{port}", headers={"Authorization": "Bearer key"})
        return self

    async def __aexit__(self, *_):
        for part in (self.client, self.control, self.scaler, self.pool):
            await part.close()

    async def ask(self, route, body=None, status=200, **more):
        method = "GET" if body is None and not more.get("data") else "POST"
        async with self.client.request(method, f"/rollout/{route}", json=body, **more) as response:
            assert response.status == status, await response.text()
            return await response.json()

    async def scale(self, direction, **body):
        return f"scale_{direction}/{(await self.ask(f'scale_{direction}', body))['request_id']}"

    async def reaches(self, route, status):
        async with asyncio.timeout(30):
            while (about := await self.ask(route))["status"] != status:
                await asyncio.sleep(0.005)
        return about

    def work(self, router=None):
        return asyncio.create_task((router or self.pool).run(lambda server: server.get("/work", 30), {}))


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


def in_cluster(test):
    async def run():
        async with Cluster() as cluster:
            await test(cluster)

    return lambda: asyncio.run(run())


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    for module in (pools, scaling):
        monkeypatch.setattr(module, "PROBE_EVERY_SECONDS", 0.02)
    monkeypatch.setattr(pools, "DRAIN_POLL_SECONDS", 0.005)
    monkeypatch.setattr(scaling, "BUSY_SECONDS", 0.05)
    monkeypatch.setattr(scaling, "QUIET_SECONDS", 0.1)


@in_cluster
async def test_scaling_out_reaches_a_total_and_in_removes_the_newest(cluster):
    cluster.version = 7
    added = await cluster.reaches(await cluster.scale("out", num_replicas=3), "ACTIVE")
    assert (added["engine_ids"], added["weight_version"], added["failed_engines"]) == ([1, 2], 7, [])
    assert [cluster.versions[server] for server in cluster.pool.servers] == [0, 7, 7]
    assert (await cluster.ask("scale_out", {"num_replicas": 3}))["status"] == "NOOP"
    dry = await cluster.ask(await cluster.scale("in", num_replicas=1, dry_run=True))
    assert (dry["selected_engines"], dry["removed_engines"]) == ([2, 1], [])
    assert (await cluster.reaches(await cluster.scale("in", num_replicas=2), "COMPLETED"))["removed_engines"] == [2]
    listed = await cluster.ask("engines")
    assert [(each["engine_id"], each["status"]) for each in listed["models"]["default"]["engines"]] == [
        (0, "ACTIVE"),
        (1, "ACTIVE"),
    ]
    assert listed["total_engines"] == (await cluster.ask("scale_out"))["total_count"] == 2


@in_cluster
async def test_bad_requests_are_refused(cluster):
    await cluster.ask("engines", status=401, headers={"Authorization": "Bearer k\N{LATIN SMALL LETTER E WITH ACUTE}y"})
    await cluster.ask("scale_out/unknown", status=404)
    await cluster.ask("scale_out", data=b"[" * 100_000, status=400)
    for body in (
        {}, [], {"num_replicas": -1}, {"num_replicas": "many"}, {"num_replicas": 10**9}, {"replicas": 2},
        {"num_replicas": "${oc.env:HOME}"}, {"engine_urls": ["node:1"]}, {"engine_urls": [{}]},
        {"num_replicas": 2, "model_name": "other"},
    ):  # fmt: skip
        await cluster.ask("scale_out", body, 400)
    await cluster.ask("scale_in", {"engine_urls": [cluster.pool.servers[0].url]}, 400)
    assert len(cluster.pool.members) == 1


@in_cluster
async def test_a_start_can_fail_time_out_or_be_cancelled(cluster):
    cluster.may_start.clear()
    route = await cluster.scale("out", num_replicas=2)
    await cluster.reaches(route, "CREATING")
    await cluster.ask("scale_in", {"num_replicas": 1}, 409)
    await cluster.ask(f"{route}/cancel", {})
    await cluster.reaches(route, "CANCELLED")
    late = await cluster.reaches(await cluster.scale("out", num_replicas=2, timeout_secs=0.01), "FAILED")
    assert "in time" in late["error_message"]
    cluster.is_full = True
    cluster.may_start.set()
    assert "No GPU" in (await cluster.reaches(await cluster.scale("out", num_replicas=2), "FAILED"))["error_message"]
    assert len(cluster.pool.members) == len(cluster.pool.servers) == 1


@in_cluster
async def test_scaling_in_drains_unless_forced(cluster):
    for force, answer in ((False, "finished"), (True, "interrupted")):
        cluster.may_finish.clear()
        await cluster.reaches(await cluster.scale("out", num_replicas=2), "ACTIVE")
        old, new = cluster.work(), cluster.work()
        await until(lambda: all(server.load for server in cluster.pool.servers))
        route = await cluster.scale("in", num_replicas=1, force=force)
        await until(new.done if force else lambda: len(cluster.pool.servers) == 1)
        cluster.may_finish.set()
        assert (await old, await new) == ("finished", answer)
        await cluster.reaches(route, "COMPLETED")


@in_cluster
async def test_no_server_joins_or_leaves_during_an_update(cluster):
    for direction, total, waiting, outcome in (
        ("out", 2, "HEALTH_CHECKING", "ACTIVE"),
        ("in", 1, "DRAINING", "COMPLETED"),
    ):
        crew = await cluster.pool.claim()
        route = await cluster.scale(direction, num_replicas=total)
        await cluster.reaches(route, waiting)
        await asyncio.sleep(0.1)
        assert cluster.pool.servers == crew.servers
        cluster.version += 1
        await cluster.equip(crew)
        cluster.pool.unclaim()
        await cluster.reaches(route, outcome)
        assert [cluster.versions[server] for server in cluster.pool.servers] == [cluster.version] * total


@in_cluster
async def test_a_server_that_is_told_to_stop_is_drained_and_replaced(cluster):
    (old,), work = cluster.pool.servers, cluster.work()
    await until(lambda: old.load)
    old.site.leaving = True
    await until(lambda: not cluster.pool.servers)
    old.site.leaving = False
    cluster.may_finish.set()
    assert await work == "finished" and old.served == 1
    await until(lambda: cluster.pool.servers)
    assert old.lost.done()


@in_cluster
async def test_the_autoscaler_follows_the_queue_within_its_limits(cluster):
    cluster.queued = 5
    cluster.scaler.follow_queues(3)
    await until(lambda: len(cluster.pool.servers) == 3)
    await asyncio.sleep(0.2)
    assert len(cluster.pool.members) == 3
    cluster.queued = 0
    await until(lambda: len(cluster.pool.members) == 1)
    await asyncio.sleep(0.2)
    assert len(cluster.pool.servers) == 1


@in_cluster
async def test_another_rank_moves_its_requests_off_a_server_that_the_first_has_lost(cluster):
    await cluster.reaches(await cluster.scale("out", num_replicas=2), "ACTIVE")
    mirror, roster = Mirror(cluster.probe, "", rank=1), Roster().after(cluster.pool)
    await mirror.follow(Roster.decoded(roster.encoded()))
    work = cluster.work(mirror)
    await until(lambda: mirror.servers[1].load)
    cluster.pool.drop(cluster.pool.servers[1], ServerError("It hangs."))
    await mirror.follow(roster.after(cluster.pool))
    await mirror.follow(roster)  # An older one may arrive later.
    cluster.may_finish.set()
    assert await work == "finished"
    assert [server.served for server in mirror.servers] == [1]
    await mirror.close()


@in_cluster
async def test_a_server_of_another_role_does_not_join(cluster):
    async def admit(server):
        server.role = "prefill"

    cluster.admit = admit
    assert "role" in (await cluster.reaches(await cluster.scale("out", num_replicas=2), "FAILED"))["error_message"]
    assert cluster.pool.is_staffed
