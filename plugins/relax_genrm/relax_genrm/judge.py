"""A judge: one named model, which reads chats and either answers them or weighs the words it might answer with."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from relax_core import option
from relax_core.interfaces.engine import EngineFactory
from relax_core.served import ServedModel, ServedSettings

type Chat = list[dict[str, Any]]


@dataclass
class Sampling:
    temperature: float = option(0.2, "0 takes the likeliest token.", at_least=0)
    top_p: float = option(1.0, "Nucleus sampling.", above=0, at_most=1)
    top_k: int = option(-1, "-1 is off. Only the engine openai has it.", at_least=-1)
    max_new_tokens: int = option(1024, "An answer is cut off at this length.", at_least=1)


@dataclass
class JudgeSettings(ServedSettings):
    sampling: Sampling = field(default_factory=Sampling)
    max_length: int | None = option(None, "Tokens of a chat and its answer. Default: 8192 at most.", at_least=2)
    template_kwargs: dict[str, Any] = option({}, "Passed to the chat template, such as enable_thinking.")


@dataclass(frozen=True)
class Answer:
    text: str
    finished: bool  # False if it was cut off


class NoVerdict(Exception):
    """This chat alone failed."""


class Busy(NoVerdict):
    """The server kept turning it away, through no fault of the chat."""


class Judge(ABC):
    """Its users say what they will ask before it starts. Then any thread may ask, and waits for the answers."""

    def __init__(self, model: ServedModel, settings: JudgeSettings) -> None:
        self.model, self.settings, self.key = model, settings, model.key

    def will_generate(self) -> None:  # noqa: B027
        """Raise UserError if it cannot."""

    @abstractmethod
    def will_weigh(self, words: Sequence[str]) -> None:
        """Raise UserError if one token cannot tell the words apart."""

    def check_room(self, chat: Chat, more_tokens: int) -> None:  # noqa: B027
        """Raise UserError if it is known that the chat cannot grow by so much."""

    @abstractmethod
    def started(self) -> AbstractContextManager[None]: ...

    @abstractmethod
    def census(self) -> tuple[int, int]:
        """How many of its engines are live, and how many there should be."""

    @abstractmethod
    def generate(self, chats: Sequence[Chat], sampling: Sampling, seed: int) -> list[Answer | NoVerdict]: ...

    @abstractmethod
    def weigh(self, chats: Sequence[Chat], words: Sequence[str]) -> list[list[float] | NoVerdict]:
        """For each chat, the probability that its answer starts with each word."""


class JudgeFactory(EngineFactory):
    """An engine that takes text, and so brings its own kind of judge."""

    @abstractmethod
    def judge(self, model: ServedModel, settings: JudgeSettings) -> Judge: ...
