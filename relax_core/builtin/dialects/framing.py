"""Reads off what a template of unknown form prints around a reply."""

import re
from functools import lru_cache
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from relax_core.data.conversation import Message
from relax_core.data.templating.probes import (
    ANSWER,
    ANSWERING,
    ASKING,
    CALL_ID,
    CALLING,
    QUESTION,
    RESULT,
    RETURNING,
    shared_start,
)
from relax_core.interfaces.dialect import ChatTemplate

_THINKING = re.compile("think|thought|reason", re.IGNORECASE)


class Closing(NamedTuple):
    text: str
    token: str


@lru_cache(maxsize=16)
def closing_of(template: ChatTemplate) -> Closing | None:
    """What follows a reply, last or not, through the token that ends it and that token's newline."""
    last = template.probe([ASKING, ANSWERING]).partition(ANSWER)[2]
    earlier = template.probe([ASKING, ANSWERING, ASKING, ANSWERING]).partition(ANSWER)[2].partition(QUESTION)[0]
    shared = shared_start(last, earlier)
    tokens = [token for token in template.added_tokens if token in shared]
    if not tokens:
        return None
    eos = template.tokenizer.eos_token
    token = eos if eos in tokens else min(tokens, key=lambda token: (shared.index(token), -len(token)))
    end = shared.index(token) + len(token)
    return Closing(shared[: end + shared.startswith("\n", end)], token)


def closing_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Empty if they cannot be told, so that sampling goes on with the model's own end tokens."""
    template = ChatTemplate.of(tokenizer)
    return [template.added_tokens[closing.token]] if (closing := closing_of(template)) else []


@lru_cache(maxsize=16)
def headers_of(template: ChatTemplate) -> tuple[str, ...]:
    """What leads from a question to a reply, and from a tool's result. Nothing if the first is in doubt."""
    after_question = _header(template, [ASKING], QUESTION)
    after_result = _header(template, [ASKING, CALLING, RETURNING], f"{RESULT}|{CALL_ID}")
    return tuple(dict.fromkeys(filter(None, [after_question, after_result]))) if after_question else ()


def _header(template: ChatTemplate, prompt: list[Message], last_word: str) -> str:
    def tail(text: str) -> str:
        return re.split(last_word, text.partition(ANSWER)[0])[-1]

    closed, opened = (tail(template.probe(prompt, open_reply=open_reply)) for open_reply in (False, True))
    leads = [tail(template.probe([*prompt, ANSWERING, *later])) for later in ([], [ASKING, ANSWERING])]
    header = shared_start(opened, *leads)
    # Sampler and trainer may part only over reasoning. With no generation prompt, the rest could be a header.
    doubtful = [opened, *leads] if opened == closed else [opened]
    rests = [text.removeprefix(header) for text in doubtful]
    return header if header.strip() and all(not rest.strip() or _THINKING.search(rest) for rest in rests) else ""
