"""A judge at OpenAI-compatible URLs, which are replicas of one model."""

import asyncio
import math
import re
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import tenacity

from relax_core import UserError, option
from relax_core.environment import read_token
from relax_core.interfaces.engine import Engine
from relax_core.job import Job
from relax_core.served import ServedModel
from relax_core.serving.background import Background
from relax_core.serving.pool import HOPELESS_STARTS, Pool, Steward
from relax_core.serving.server import Server, ServerError
from relax_core.serving.sources import Attached, is_address
from relax_genrm.judge import Answer, Busy, Chat, Judge, JudgeFactory, JudgeSettings, NoVerdict, Sampling

PROBE_SECONDS = 30
TOP_LOGPROBS = 20  # the most that OpenAI gives
BUSY = (429, 500, 502, 503, 504)
BAD_REQUEST = (400, 413, 422)
BACKOFF = tenacity.wait_random_exponential(multiplier=0.5, max=30)
ATTEMPTS = 10

# The server's tokenizer is unknown, so these are the forms that the known ones give to their special tokens.
SPECIAL_TOKEN = re.compile(
    r"<(?=[|\uff5c]|\w+\|>|</?SYS>>|/?(?:s|bos|eos|pad|unk|[\w:]{1,30}_\w{1,30})>)"
    r"|\[(?=/?(?:INST|gMASK|[A-Z]+_[A-Z_]+)\])"
)
ZERO_WIDTH_SPACE = "\u200b"


@dataclass
class OpenAi(JudgeFactory):
    urls: list[str] = option([], "Base URLs, such as http://host:8000/v1. Each serves the judge's model.")
    token_env: str | None = option(None, "The name of an environment variable that holds the API key.")
    body: dict[str, Any] = option({}, "More fields for every request, such as reasoning_effort.")
    max_requests: int = option(64, "Requests in flight from each rank.", at_least=1)
    timeout: float = option(600.0, "Seconds to wait for an answer, or for a lost server to come back.", above=0)

    def prepare(self, job: Job) -> None:
        raise UserError(f"{job.engine_key}.name: the engine openai gives text, not tokens, so it serves only judges.")

    def start(self, job: Job, max_length: int) -> Engine:
        raise NotImplementedError

    def judge(self, model: ServedModel, settings: JudgeSettings) -> Judge:
        if not self.urls or not all(map(is_address, self.urls)):
            raise UserError(f"{model.key}.engine.urls must list URLs like http://host:8000/v1, with no login in them.")
        token = read_token(self.token_env, f"{model.key}.engine.token_env") if self.token_env else ""
        return OpenAiJudge(model, settings, self, token)


class OpenAiJudge(Judge):
    def __init__(self, model: ServedModel, settings: JudgeSettings, engine: OpenAi, token: str) -> None:
        super().__init__(model, settings)
        self._engine, self._closing = engine, threading.Lock()
        self._sources = [_Awaited(Attached(url.rstrip("/"), token, "/models"), engine.timeout) for url in engine.urls]

    def will_weigh(self, words: Sequence[str]) -> None:
        for short, long in permutations(words, 2):
            if long.casefold().startswith(short.casefold()):
                raise UserError(
                    f"the verdict {long!r} starts with {short!r}, and the fast mode reads only one token. "
                    "Choose others, such as 0 to 9, or set mode=generate."
                )

    @contextmanager
    def started(self) -> Iterator[None]:
        self._background = background = Background(self.key)
        self._slots = asyncio.Semaphore(self._engine.max_requests)
        self._pool = Pool(f"{self.key}.engine", _Listing(self.key, self.settings.model), self._engine.timeout)
        try:
            background.wait(self._pool.start(self._sources))
            yield
        finally:
            with self._closing:
                background.wait(self._close())
            background.close()

    def census(self) -> tuple[int, int]:
        return len(self._pool.servers), len(self._sources)

    def generate(self, chats: Sequence[Chat], sampling: Sampling, seed: int) -> list[Answer | NoVerdict]:
        def read(choice: Any) -> Answer:
            return Answer((choice["message"]["content"] or "").strip(), choice["finish_reason"] == "stop")

        fields = {"temperature": sampling.temperature, "top_p": sampling.top_p, "max_tokens": sampling.max_new_tokens}
        return self._ask(chats, fields | ({"top_k": sampling.top_k} if sampling.top_k > 0 else {}), read)

    def weigh(self, chats: Sequence[Chat], words: Sequence[str]) -> list[list[float] | NoVerdict]:
        def read(choice: Any) -> list[float]:
            shares = [0.0] * len(words)
            for likely in choice["logprobs"]["content"][0]["top_logprobs"]:
                start = likely["token"].strip().casefold()
                # One letter of a longer verdict is more likely a word of its own, such as I or A.
                found = [i for i, word in enumerate(words) if word.casefold()[: max(len(start), 2)] == start]
                if len(found) == 1:
                    shares[found[0]] += math.exp(likely["logprob"])
            return shares

        fields = {"temperature": 1, "max_tokens": 1, "logprobs": True, "top_logprobs": TOP_LOGPROBS}
        return self._ask(chats, fields, read)

    async def _close(self) -> None:
        await self._pool.close()
        backing_off = asyncio.all_tasks() - {asyncio.current_task()}
        for task in backing_off:
            task.cancel()
        await asyncio.gather(*backing_off, return_exceptions=True)

    def _ask[T](self, chats: Sequence[Chat], fields: dict[str, Any], read: Callable[[Any], T]) -> list[T | NoVerdict]:
        if self.settings.template_kwargs:
            fields = fields | {"chat_template_kwargs": self.settings.template_kwargs}
        fields = fields | self._engine.body | {"model": self.settings.model}
        affinity: dict[str, Server] = {}

        async def one(chat: Chat) -> T | NoVerdict:
            body = fields | {"messages": [message | {"content": defused(message["content"])} for message in chat]}
            async with self._slots:
                return await self._pool.run(lambda server: self._post(server, body, read), affinity)

        with self._closing:
            if self._pool.error:
                raise self._pool.error
            futures = [self._background.start(one(chat)) for chat in chats]
        return [future.result() for future in futures]

    async def _post[T](self, server: Server, body: dict[str, Any], read: Callable[[Any], T]) -> T | NoVerdict:
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(lambda error: isinstance(error, ServerError) and error.status in BUSY),
            wait=BACKOFF, stop=tenacity.stop_after_attempt(ATTEMPTS), reraise=True,
        )  # fmt: skip
        try:
            async for attempt in retrying:
                with attempt:
                    answer = await server.within(self._engine.timeout, server.post("/chat/completions", **body))
        except ServerError as error:
            if error.status in BUSY + BAD_REQUEST:
                return (Busy if error.status in BUSY else NoVerdict)(str(error))
            raise
        try:
            return read(answer["choices"][0])
        except (LookupError, TypeError, AttributeError):
            wanted = "top_logprobs, which the fast mode needs" if "logprobs" in body else "message"
            return NoVerdict(f"The answer of {server.url} has no {wanted}.")


def defused(text: str) -> str:
    """The same to a reader, but with no special token that the server's tokenizer would find."""
    return SPECIAL_TOKEN.sub(rf"\g<0>{ZERO_WIDTH_SPACE}", text)


@dataclass
class _Listing(Steward):
    key: str
    model: str

    async def probe(self, server: Server) -> None:
        try:
            await server.get("/models", PROBE_SECONDS)
        except ServerError as error:
            if error.status != 429:
                raise

    async def admit(self, server: Server) -> None:
        """Some servers answer under any name, and would hide a URL that is another judge's."""
        try:
            served = [str(model["id"]) for model in (await server.get("/models", PROBE_SECONDS))["data"]]
        except (LookupError, TypeError):
            raise ServerError(f"{server.url}/models does not list models as OpenAI does.") from None
        if self.model not in served:
            raise ServerError(f"{self.key}.model is {self.model}, but {server.url} serves {', '.join(served)[:300]}.")


@dataclass
class _Awaited:
    """A URL that must answer at the start, and after that is given time to come back."""

    source: Attached
    seconds: float
    has_answered: bool = False

    @asynccontextmanager
    async def server(self) -> AsyncIterator[Server]:
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(ServerError),
            stop=tenacity.stop_after_delay(self.seconds / HOPELESS_STARTS if self.has_answered else 0),
            reraise=True,
        )
        async with AsyncExitStack() as stack:
            async for attempt in retrying:
                with attempt:
                    server = await stack.enter_async_context(self.source.server())
            self.has_answered = True
            yield server
