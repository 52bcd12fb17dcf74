"""A judge on any engine that takes tokens, such as the embedded one or SGLang."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import cache

import numpy as np
import xxhash

from relax_core import RunError, UserError
from relax_core.data.chat import prompt_ids
from relax_core.data.conversation import Conversation
from relax_core.errors import describe
from relax_core.interfaces.engine import Completion, Engine, Query, Request, Scorer, Scores, Service
from relax_core.samples import Ids
from relax_core.served import ServedModel
from relax_genrm.judge import Answer, Chat, Judge, JudgeSettings, NoVerdict, Sampling

DEFAULT_MAX_LENGTH = 8192
# More than a chat template adds around a message.
FRAME_TOKENS = 512
PROBE: Chat = [{"role": "user", "content": "?"}]
# The first token is read as the verdict, so it must not open the model's reasoning.
NO_THINKING = {"enable_thinking": False}


class TokenJudge(Judge):
    def __init__(self, model: ServedModel, settings: JudgeSettings) -> None:
        super().__init__(model, settings)
        self._job, self._tokenizer = model.job, model.job.model.tokenizer
        context = model.job.model.context_length or DEFAULT_MAX_LENGTH
        self._max_length = settings.max_length or min(context, DEFAULT_MAX_LENGTH)
        if not self._tokenizer.chat_template:
            raise UserError("model.path has no chat template. Use the model's instruct version.")
        model.prepare(self._max_length)
        self._probe = self._ids(PROBE, {})
        self._generates = self._weighs = False
        self._services: list[Service] = []
        self._first_tokens = cache(self._first_tokens)  # type: ignore[method-assign]
        # What an engine batches together would otherwise depend on timing.
        self._turn = threading.Lock() if self._job.deterministic else nullcontext()

    def will_generate(self) -> None:
        if self.settings.sampling.top_k > 0:
            raise UserError(f"{self.key}.sampling.top_k needs the engine openai. Use top_p.")
        self._generates = True

    def will_weigh(self, words: Sequence[str]) -> None:
        self._first_tokens(tuple(words))
        self._weighs = True

    def check_room(self, chat: Chat, more_tokens: int) -> None:
        room = self._max_length - more_tokens
        # A token has at least a byte, so most chats need not be tokenised.
        if sum(len(message["content"].encode()) for message in chat) + FRAME_TOKENS <= room:
            return
        if (length := len(self._ids(chat, NO_THINKING if self._weighs else {}))) > room:
            raise UserError(
                f"{self.key} reads {self._max_length} tokens, but its prompt takes {length}, and the replies and "
                f"the verdict up to {more_tokens}. Raise {self.key}.max_length, or lower rollout.max_tokens"
                + (f" or {self.key}.sampling.max_new_tokens." if self._generates else ".")
            )

    @contextmanager
    def started(self) -> Iterator[None]:
        with ExitStack() as stack:
            with self.model.named():
                self._start(stack)
            yield

    def census(self) -> tuple[int, int]:
        return min(service.census() for service in self._services)

    def generate(self, chats: Sequence[Chat], sampling: Sampling, seed: int) -> list[Answer | NoVerdict]:
        if sampling.top_k > 0:
            return [NoVerdict(f"The engine of {self.key} has no top_k. Use top_p.")] * len(chats)

        def request(ids: Ids) -> Request:
            own_seed = xxhash.xxh3_64_intdigest(ids.tobytes(), seed) >> 1
            max_tokens = min(sampling.max_new_tokens, self._max_length - len(ids))
            return Request(ids, max_tokens, own_seed, sampling.temperature, sampling.top_p, self._job.stop_ids)

        with self._turn:
            return self._ask(chats, {}, lambda prompts: self._engine.submit(list(map(request, prompts))), self._answer)

    def weigh(self, chats: Sequence[Chat], words: Sequence[str]) -> list[list[float] | NoVerdict]:
        word_of = self._first_tokens(tuple(words))

        def submit(prompts: list[Ids]) -> list[Future[Scores]]:
            return self._scorer.score([Query(ids, len(ids), tuple(word_of)) for ids in prompts])

        def by_word(scores: Scores) -> list[float]:
            return np.bincount(list(word_of.values()), np.exp(scores.candidates)).tolist()

        return self._ask(chats, NO_THINKING, submit, by_word)

    def _start(self, stack: ExitStack) -> None:
        engines, services = self.model.engines, self._services
        if self._generates:
            self._engine: Engine = stack.enter_context(closing(engines.start(self._job, self._max_length)))
            services.append(self._engine)
            # An engine may capture CUDA graphs at its first request, while no other model should be running.
            self._engine.submit([Request(self._probe[:1], 1, 0)])[0].result()
        if self._weighs:
            if not (services and isinstance(services[-1], Scorer)):
                services.append(stack.enter_context(closing(engines.start_scorer(self._job, self._max_length))))
            assert isinstance(services[-1], Scorer)
            self._scorer: Scorer = services[-1]

    def _ask[T, R](
        self,
        chats: Sequence[Chat],
        template_kwargs: dict[str, bool],
        submit: Callable[[list[Ids]], list[Future[T]]],
        read: Callable[[T], R],
    ) -> list[R | NoVerdict]:
        prompts = [self._prompt(chat, template_kwargs) for chat in chats]
        try:
            futures = iter(submit([ids for ids in prompts if not isinstance(ids, NoVerdict)]))
            return [ids if isinstance(ids, NoVerdict) else read(next(futures).result()) for ids in prompts]
        except RunError:
            raise
        except Exception as error:  # The engine's, and no reply's fault.
            raise RunError(f"{self.key}: its engine failed. {describe(error)}") from error

    def _prompt(self, chat: Chat, template_kwargs: dict[str, bool]) -> Ids | NoVerdict:
        try:
            ids = self._ids(chat, template_kwargs)
        except UserError as error:
            return NoVerdict(str(error))
        if len(ids) >= self._max_length:
            return NoVerdict(f"The prompt has {len(ids)} tokens, but {self.key}.max_length is {self._max_length}.")
        return ids

    def _ids(self, chat: Chat, template_kwargs: dict[str, bool]) -> Ids:
        """A special token in a message stays text."""
        conversation = Conversation(chat, template_kwargs=self.settings.template_kwargs | template_kwargs)
        return prompt_ids(self._tokenizer, conversation, templated=True)

    def _answer(self, completion: Completion) -> Answer:
        finished = completion.stop == "stop"
        ids = completion.ids[:-1] if finished else completion.ids
        return Answer(self._tokenizer.decode(ids.tolist(), skip_special_tokens=True).strip(), finished)

    def _first_tokens(self, words: tuple[str, ...]) -> dict[int, int]:
        """For each token that starts a word, that word's index. Another spelling counts if it is one token."""
        word_of: dict[int, int] = {}
        for index, word in enumerate(words):
            if (other := word_of.setdefault(self._tokens(word)[0], index)) != index:
                raise UserError(
                    f"the verdicts {words[other]!r} and {word!r} start with the same token of {self.key}, "
                    "and the fast mode reads only one. Choose others, such as 0 to 9, or set mode=generate."
                )
        for index, word in enumerate(words):
            for spelling in (word, word.lower(), word.capitalize()):
                for tokens in (self._tokens(spelling), self._tokens(f" {spelling}")):
                    if len(tokens) == 1:
                        word_of.setdefault(tokens[0], index)
        return word_of

    def _tokens(self, text: str) -> list[int]:
        """As at the start of a line. Some tokenizers would put a space before a text of its own."""
        line_break, both = self._tokenizer(["\n", f"\n{text}"], add_special_tokens=False)["input_ids"]
        if both[: len(line_break)] == line_break:
            return both[len(line_break) :]
        return self._tokenizer(text, add_special_tokens=False)["input_ids"]
