"""A client of `relax serve`. It imports no model code."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

import httpx2
import tenacity

from relax_genrm import TOKEN_VARIABLE

CONNECT_SECONDS = 10
BACKOFF = tenacity.wait_random_exponential(multiplier=0.5, max=30)


class ServiceError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"{status}: {message}")
        self.status = status


class Client:
    """Threads may share one. It tries again when the service is full, has no live engine or cannot be reached."""

    def __init__(self, url: str, token: str | None = None, *, attempts: int = 10, timeout: float = 600.0) -> None:
        token = token or os.environ.get(TOKEN_VARIABLE, "").strip()
        self._attempts = attempts
        self._http = httpx2.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=httpx2.Timeout(timeout, connect=CONNECT_SECONDS),
            limits=httpx2.Limits(max_connections=None),
        )

    def generate(self, messages: Sequence[Mapping[str, str]], route_key: str | None = None, **sampling: float) -> str:
        """`sampling` may have temperature, top_p, top_k and max_new_tokens."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_passing),
            wait=BACKOFF, stop=tenacity.stop_after_attempt(self._attempts), reraise=True,
        )  # fmt: skip
        body = {"messages": list(messages), "route_key": route_key, "sampling_params": sampling}
        return retrying(self._call, "POST", "generate", body)["response"]

    def health(self) -> dict[str, Any]:
        return self._call("GET", "health")

    def metrics(self) -> dict[str, Any]:
        return self._call("GET", "metrics")

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, method: str, route: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        response = self._http.request(method, route, json=body)
        if not response.is_success:
            raise ServiceError(response.status_code, response.text[:500])
        return response.json()


def _is_passing(error: BaseException) -> bool:
    if isinstance(error, ServiceError):
        return error.status in (429, 503)
    return isinstance(error, httpx2.NetworkError | httpx2.RemoteProtocolError)
