"""The conversations of one episode, as trees of replies. It finds the reply that a request goes on from."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import xxhash

from relax_core import RunError
from relax_core.data.conversation import Conversation, Message
from relax_core.interfaces.engine import Completion
from relax_core.samples import Sample


@dataclass(eq=False)
class Turn:
    """A reply, with the context that it was sampled in."""

    parent: "Turn | None"
    prompt: Sample
    completion: Completion
    heard: list[Message]  # the messages between its parent and it
    message: Message
    is_malformed: bool = False
    stop_text: str | None = None  # the client's stop sequence that ended it

    @property
    def ids(self) -> np.ndarray:
        return np.concatenate([self.prompt.ids, self.completion.ids])

    @property
    def length(self) -> int:
        return len(self.prompt.ids) + len(self.completion.ids)

    def path(self) -> list["Turn"]:
        turns = [self]
        while parent := turns[-1].parent:
            turns.append(parent)
        return turns[::-1]

    def messages(self) -> list[Message]:
        return [message for turn in self.path() for message in (*turn.heard, turn.message)]


class Place(NamedTuple):
    """A request's first `known` messages end with the reply of `parent`."""

    parent: Turn | None
    known: int
    digest: bytes  # of the other messages


class Forest:
    def __init__(self) -> None:
        self.turns: list[Turn] = []
        self._replies: dict[tuple[Turn | None, bytes], list[Turn]] = {}  # newest first

    def locate(self, conversation: Conversation) -> Place:
        """Reads each message once. Replies that read alike are all followed, until a later one tells them apart."""
        parents: Sequence[Turn | None] = [None]
        known = 0
        heard = xxhash.xxh3_128(_canonical([conversation.tools or None, conversation.template_kwargs]))
        for count, message in enumerate(conversation.messages, 1):
            replies = (turn for parent in parents for turn in self._replies.get((parent, heard.digest()), ()))
            if message["role"] == "assistant" and (alike := _alike(replies, message)):
                parents, known = alike, count
                heard.reset()
            else:
                heard.update(_canonical([*_said(message), message.get("reasoning_content"), message.get("name")]))
        return Place(parents[0], known, heard.digest())

    def add(self, place: Place, turn: Turn) -> None:
        if (experts := turn.completion.experts) is not None:
            if len(experts) != turn.length - 1:
                raise RunError(f"The engine read {turn.length - 1} tokens, but gave the experts of {len(experts)}.")
            # Tokens that an earlier turn read keep the experts that they had then.
            own = experts[turn.parent.length - 1 if turn.parent else 0 :].copy()
            turn.completion = replace(turn.completion, experts=own)
        self.turns.append(turn)
        self._replies.setdefault((place.parent, place.digest), []).insert(0, turn)

    def tips(self, ends: Iterable[Turn]) -> list[Turn]:
        """Those of `ends` that no other goes on from, oldest first."""
        wanted, passed = set(ends), set()
        for turn in reversed(self.turns):
            if turn in wanted or turn in passed:
                passed.add(turn.parent)
        return [turn for turn in self.turns if turn in wanted and turn not in passed]


def flatten(tips: Sequence[Turn]) -> tuple[list[Sample], list[Turn]]:
    """A sample for each tip, and the turns in the order in which those train them: each once."""
    samples: list[Sample] = []
    seen: dict[Turn, None] = {}
    for tip in tips:
        path = tip.path()
        own = [turn for turn in path if turn not in seen]
        trained = np.zeros(tip.length, bool)
        for turn in own:
            trained[len(turn.prompt.ids) : turn.length] = True
        signals = {"sampler_logp": np.concatenate([turn.completion.logprobs for turn in own])}
        routed = [turn.completion.experts for turn in path if turn.completion.experts is not None]
        samples.append(Sample(tip.ids, trained, signals, tip.prompt.media, np.concatenate(routed) if routed else None))
        seen |= dict.fromkeys(own)
    return samples, list(seen)


def _alike(replies: Iterable[Turn], message: Message) -> list[Turn]:
    """The likeliest first. A client may drop a reply's reasoning and rename its calls, or keep them as clues."""
    said, reasoning = _canonical(_said(message)), message.get("reasoning_content", "").strip()
    alike = [
        turn
        for turn in replies
        if _canonical(_said(turn.message)) == said and reasoning in ("", turn.message.get("reasoning_content"))
    ]
    return sorted(alike, key=lambda turn: _call_ids(turn.message) != _call_ids(message))


def _call_ids(message: Message) -> list[str | None]:
    return [call.get("id") for call in message.get("tool_calls", ())]


def _said(message: Message) -> list[Any]:
    content = message["content"]
    if message["role"] == "assistant" and isinstance(content, str):
        content = content.strip()
    return [message["role"], content, [_whole_numbers(call["function"]) for call in message.get("tool_calls", ())]]


def _whole_numbers(value: Any) -> Any:
    """JavaScript writes 1.0 as 1."""
    if isinstance(value, dict):
        return {key: _whole_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_whole_numbers, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


_ENCODER = json.JSONEncoder(sort_keys=True, default=xxhash.xxh3_128_hexdigest)


def _canonical(value: Any) -> bytes:
    return _ENCODER.encode(value).encode()
