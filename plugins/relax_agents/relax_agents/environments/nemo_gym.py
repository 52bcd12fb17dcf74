"""A NeMo Gym agent server plays the episode, and calls the gateway as its model."""

from dataclasses import dataclass

import aiohttp

from relax_agents.environments import AgentFailed, Environment, Outcome, Setup
from relax_agents.session import Session
from relax_agents.values import is_number, read_reward, strict_json
from relax_core import RunError, UserError, option
from relax_core.data.rows import Row

PARAMETERS = "responses_create_params"


@dataclass
class NemoGym(Environment):
    uses_gateway = True

    urls: list[str] = option([], "The agent server of each rank's Gym.")

    def prepare(self, setup: Setup) -> None:
        if len(self.urls) < setup.job.planned_ranks:
            raise UserError(f"urls must list an agent server for each of the {setup.job.planned_ranks} ranks.")
        for url in self.urls:
            setup.gateway.check_url(url)
        if not setup.gateway.port:
            raise UserError("Gym must know where to call back, so agent.gateway.port is required.")
        self._url = self.urls[setup.job.ranks.rank].rstrip("/")
        self._client: aiohttp.ClientSession | None = None

    def check(self, row: Row) -> None:
        if not isinstance(row.columns.get(PARAMETERS), dict):
            raise UserError(f"a row for NeMo Gym needs the object {PARAMETERS}.")

    async def play(self, session: Session) -> Outcome:
        order = session.order
        # Gym keeps a rollout's state in cookies, which must not pass to the next.
        self._client = self._client or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        identity = {"_ng_rollout_id": session.key, "_ng_task_index": order.visit, "_ng_rollout_index": order.member}
        body = {name: value for name, value in order.row.columns.items() if not name.startswith("_ng_")} | identity
        try:
            async with self._client.post(f"{self._url}/run", json=body, allow_redirects=False) as response:
                status, answer = response.status, await response.read()
        except aiohttp.ClientConnectorError as error:
            raise RunError(f"NeMo Gym does not answer at {self._url}: {error.os_error}") from error
        if status != 200 and session.limit:
            return Outcome()
        if status != 200:
            raise AgentFailed(f"NeMo Gym answered {status}: {answer.decode(errors='replace')[:300]}")
        result = strict_json(answer)
        if result.get("mask_sample"):
            raise AgentFailed("NeMo Gym masked the episode.")
        details = {name: float(value) for name, value in (result.get("metrics") or {}).items() if is_number(value)}
        return Outcome(read_reward(result["reward"])[0], details, is_truncated=bool(result.get("truncated")))

    async def close(self) -> None:
        if self._client:
            await self._client.close()
