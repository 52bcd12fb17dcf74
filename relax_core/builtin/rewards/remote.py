"""Asks a server for the reward."""

import io
import json
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass

import httpx2
import tenacity

from relax_core import UserError, option
from relax_core.builtin.rewards.awaiting import await_all, patience
from relax_core.environment import read_token
from relax_core.errors import describe
from relax_core.interfaces.reward import Reply, Reward, Score

MAX_RESPONSE_BYTES = 2**20
CONNECT_SECONDS = 10
BACKOFF = tenacity.wait_random_exponential(multiplier=0.5, max=8)


class Unavailable(Exception):
    """The server may answer if asked again."""


class BadResponse(Exception):
    """Asking again would not help."""


@dataclass
class Http(Reward):
    reads = ("text", "images")

    url: str = option("???", "Gets a POST of {prompt, response, label}, and answers with a JSON number or object.")
    token_env: str | None = option(None, "The name of an environment variable that holds a bearer token.")
    score_key: str = option("score", "Where the reward is, if the answer is an object.")
    attempts: int = option(10, "The most requests for one reply.", at_least=1)

    @property
    def batched(self) -> bool:
        return True

    def load(self) -> None:
        url = httpx2.URL(self.url)
        if url.userinfo:
            raise UserError("the url holds a login, which would be saved with the run. Use token_env.")
        if url.scheme not in ("http", "https") or not url.host:
            raise UserError(f"the url must start with http:// or https:// and a host, unlike {self.url!r}.")
        self._token = "" if self.token_env is None else read_token(self.token_env, "token_env")
        # Uncompressed, so that the bound on a response's size holds for memory too.
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        self._client = httpx2.AsyncClient(
            headers=headers | ({"Authorization": f"Bearer {self._token}"} if self._token else {}),
            timeout=httpx2.Timeout(None, connect=CONNECT_SECONDS),
            limits=httpx2.Limits(max_connections=None),
        )

    def score(self, replies: Sequence[Reply]) -> list[Score]:
        return await_all(map(self._score, replies), self.limits)

    async def _score(self, reply: Reply) -> Score:
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(Unavailable),
            wait=BACKOFF,
            stop=tenacity.stop_after_attempt(self.attempts) | tenacity.stop_before_delay(patience(self.limits)),
            reraise=True,
        )
        request = {"prompt": reply.row.prompt, "response": reply.text, "label": reply.row.label}
        if reply.image:
            reply.image.save(png := io.BytesIO(), "PNG", compress_level=1)
            request["image"] = b64encode(png.getvalue()).decode()
        body: bytes = await retrying(self._post, json.dumps(request, default=str))
        try:
            answer = json.loads(body)
        except ValueError as error:
            raise BadResponse(f"the server's answer is not JSON: {self._excerpt(body)}") from error
        details = answer if isinstance(answer, dict) else {self.score_key: answer}
        score = details.pop(self.score_key, None)
        if not isinstance(score, int | float):
            raise BadResponse(f"the server's answer has no number under {self.score_key!r}: {self._excerpt(body)}")
        return details | {"score": score}

    async def _post(self, request: str) -> bytes:
        body = b""
        try:
            async with self._client.stream("POST", self.url, content=request) as response:
                async for chunk in response.aiter_raw():
                    if len(body := body + chunk) > MAX_RESPONSE_BYTES:
                        raise BadResponse(f"the server's answer is over {MAX_RESPONSE_BYTES:,} bytes")
        except (httpx2.NetworkError, httpx2.TimeoutException, httpx2.RemoteProtocolError) as error:
            raise Unavailable(f"no answer from {httpx2.URL(self.url).netloc.decode()}. {describe(error)}") from error
        if not response.is_success:
            failure = Unavailable if response.status_code == 429 or response.is_server_error else BadResponse
            raise failure(f"the server answered {response.status_code}: {self._excerpt(body)}")
        return body

    def _excerpt(self, body: bytes) -> str:
        """Errors are saved with the run, and a server may echo the token."""
        text = body.decode(errors="replace")
        return repr((text.replace(self._token, "***") if self._token else text)[:200])
