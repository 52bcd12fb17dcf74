"""One rollout while it is played: its requests to the model, its limits, and the episode that comes of it."""

import asyncio
import secrets
from bisect import bisect_left
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xxhash

from relax_agents.forest import Forest, Place, Turn
from relax_agents.framing import Framing
from relax_core import UserError
from relax_core.data.conversation import Conversation, Message
from relax_core.data.messages import with_system
from relax_core.interfaces.agent import Order
from relax_core.interfaces.engine import Completion, Request
from relax_core.job import Job
from relax_core.samples import Sample

# More text than this is tokenised on a thread, so that it holds up no other episode.
QUICK_CHARACTERS = 20_000


class Refusal(Exception):
    """A request that cannot be honoured."""

    def __init__(self, message: str, code: str = "invalid_request", status: int = 400) -> None:
        super().__init__(message)
        self.code, self.status = code, status


class LimitReached(Refusal):
    pass


@dataclass(frozen=True)
class Ask:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    template_kwargs: dict[str, Any] | None = None  # over data.template_kwargs
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    may_call: bool = True


@dataclass(frozen=True)
class Rules:
    """What all the sessions of a run share."""

    job: Job
    framing: Framing
    max_turns: int
    context: int
    seconds: float


class Clock:
    """Counts only the time in which the agent is not waiting for the model."""

    def __init__(self, seconds: float) -> None:
        self.has_expired = False
        self._left, self._waits = seconds, 0
        self._on_expiry: Callable[[], object] | None = None

    def start(self, on_expiry: Callable[[], object]) -> None:
        self._on_expiry = on_expiry
        self._timer = asyncio.get_running_loop().call_later(self._left, self._expire)

    def stop(self) -> None:
        self._on_expiry = None
        self._timer.cancel()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        if not self._waits:
            self._left = self._timer.when() - asyncio.get_running_loop().time()
            self._timer.cancel()
        self._waits += 1
        try:
            yield
        finally:
            self._waits -= 1
            if not self._waits and self._on_expiry and not self.has_expired:
                self.start(self._on_expiry)

    def _expire(self) -> None:
        assert self._on_expiry
        self.has_expired = True
        self._on_expiry()


class Session:
    """Use it on the player's event loop alone."""

    def __init__(self, order: Order, rules: Rules, sample: Callable[["Session", Request], Awaitable[Completion]]):
        self.order, self.rules, self._sample = order, rules, sample
        self.key = secrets.token_hex(24)
        self.base_url = ""  # of the gateway
        self.forest = Forest()
        self.clock = Clock(rules.seconds)
        self.limit: str | None = None  # the one that refused the last request, or cut its reply off
        self.fault: BaseException | None = None  # of the engine, which must stop the run whatever the agent makes of it
        self._open = 0
        self._repeats: Counter[int] = Counter()

    @property
    def messages(self) -> list[Message]:
        """The row's prompt."""
        prompt = self.order.row.prompt
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        return with_system(messages, self.rules.job.config.data.system_prompt)

    def conversation(self, ask: Ask) -> Conversation:
        options = self.rules.job.config.data.template_kwargs | (ask.template_kwargs or {})
        return Conversation(ask.messages, ask.tools, options)

    async def ask(self, ask: Ask) -> Turn:
        """Sample the next reply. A request that is cancelled leaves no turn."""
        if not ask.messages or ask.messages[-1]["role"] == "assistant":
            raise Refusal("The last message must be the user's or a tool's. A reply cannot be prefilled.")
        if len(self.forest.turns) + self._open >= self.rules.max_turns:
            self.limit = "turns"
            raise LimitReached(f"The episode has used its {self.rules.max_turns} turns.", "turn_limit_exceeded")
        self._open += 1
        try:
            with self.clock.waiting():
                return await self._reply(ask)
        finally:
            self._open -= 1

    async def _reply(self, ask: Ask) -> Turn:
        conversation, framing = self.conversation(ask), self.rules.framing
        place = self.forest.locate(conversation)
        prompt = await self._prompt(conversation, place)
        request = self._request(prompt, ask)
        completion = await self._sample(self, request)

        text = framing.text(completion.ids[: -1 if completion.stop == "stop" else None])
        if stop_text := min((stop for stop in ask.stop if stop in text), key=text.index, default=None):
            completion, text = self._cut(completion, stop_text), text.partition(stop_text)[0]
        message, is_malformed = framing.message(text, ask.tools if ask.may_call else None, request.seed)
        turn = Turn(place.parent, prompt, completion, ask.messages[place.known :], message, is_malformed, stop_text)
        self.forest.add(place, turn)
        if self.limit != "turns":  # That one stands, though a request beside the refused one ends later.
            cut_by = "tokens" if turn.length == self.rules.context else "length"
            self.limit = None if completion.stop == "stop" else cut_by
        return turn

    async def _prompt(self, conversation: Conversation, place: Place) -> Sample:
        parent = place.parent
        arguments = conversation, place.known, int(parent.completion.ids[-1]) if parent else None
        contents = [message["content"] for message in conversation.messages[place.known :]]
        characters = sum(len(content) for content in contents if isinstance(content, str))
        self._room_after(characters // self.rules.framing.longest_token)
        is_slow = characters > QUICK_CHARACTERS or any(isinstance(content, list) for content in contents)
        try:
            context = self.rules.framing.context
            new = await asyncio.to_thread(context, *arguments) if is_slow else context(*arguments)
        except UserError as error:
            raise Refusal(str(error)) from error
        if not parent:
            return new
        ids = np.concatenate([parent.prompt.ids, parent.completion.ids, new.ids])
        media = (*parent.prompt.media, *((parent.length + start, part) for start, part in new.media))
        return Sample(ids, np.zeros(len(ids), bool), media=media)

    def _request(self, prompt: Sample, ask: Ask) -> Request:
        order, job, room = self.order, self.rules.job, self._room_after(len(prompt.ids))
        # By content, since the order in which an agent's parallel requests arrive is chance.
        content = xxhash.xxh3_64_intdigest(prompt.ids.tobytes(), order.seed)
        self._repeats[content] += 1
        seed = xxhash.xxh3_64_intdigest(str(self._repeats[content]).encode(), content) >> 1
        max_tokens = min(room, job.config.rollout.max_tokens, ask.max_tokens or room)
        settings = order.temperature, order.top_p, job.stop_ids, prompt.media
        return Request(prompt.ids, max_tokens, seed, *settings, conversation=(order.training, order.visit))

    def _room_after(self, tokens: int) -> int:
        if tokens >= (context := self.rules.context):
            self.limit = "tokens"
            # Frameworks look for either API's wording, and then shorten their history.
            wording = f"prompt is too long: at least {tokens} tokens, and the maximum context length is {context}."
            raise LimitReached(wording, "context_length_exceeded")
        return context - tokens

    def _cut(self, completion: Completion, stop_text: str) -> Completion:
        """As if sampling had ended with the token that completes `stop_text`."""
        ids, experts = completion.ids, completion.experts
        count = bisect_left(range(len(ids)), True, key=lambda end: stop_text in self.rules.framing.text(ids[:end]))
        experts = None if experts is None else experts[: len(experts) - len(ids) + count]
        kept = {name: getattr(completion, name)[:count] for name in ("ids", "logprobs", "versions")}
        return replace(completion, stop="stop", experts=experts, **kept)
