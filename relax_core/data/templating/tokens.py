"""Tokenises rendered text in which some control tokens are quoted, and so must stay text."""

import json
import re
from bisect import bisect_right
from collections.abc import Iterable
from functools import lru_cache
from operator import itemgetter
from typing import Any

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

from relax_core.errors import UserError

# Unicode keeps U+FDD0 and up for a program's own use. This one goes inside a quoted delimiter, so that neither a
# search nor the tokenizer finds the delimiter whole. It yields no token itself.
QUOTE = "\ufdd0"
_OUR_MARKS = re.compile("[\ufdd0-\ufdd3]")

Span = tuple[int, int]


class Quoter:
    """Breaks each of `delimiters` in every string of a JSON-like value."""

    def __init__(self, delimiters: Iterable[str]) -> None:
        choices = "|".join(map(re.escape, sorted(delimiters))) or "(?!)"
        self._any, self._first_character = re.compile(choices), re.compile(f"(?={choices}).", re.DOTALL)

    def __call__(self, value: Any) -> Any:
        if isinstance(value, str):
            value = value if value.isascii() else _OUR_MARKS.sub("\ufffd", value)
            return self._first_character.sub(rf"\g<0>{QUOTE}", value) if self._any.search(value) else value
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        return [self(item) for item in value] if isinstance(value, list | tuple) else value


def tokenise(tokenizer: PreTrainedTokenizerBase, text: str) -> tuple[list[int], list[Span]]:
    """The ids of `text`, with no BOS added, and where each lies in it."""
    backend = _backend_for(tokenizer, text)
    if QUOTE not in text:
        encoding = backend.encode(text, add_special_tokens=False)
        return encoding.ids, encoding.offsets
    reader, added = _quote_reader(tokenizer)
    encoding = reader.encode(text, add_special_tokens=False)
    ids, offsets = encoding.ids, encoding.offsets
    # Some vocabularies hold the special tokens as ordinary pieces too.
    for quote in re.finditer(QUOTE, text):
        index = bisect_right(offsets, quote.start(), key=itemgetter(1))
        if index < len(ids) and ids[index] in added and offsets[index][0] < quote.start():
            raise UserError(f"A message contains {added[ids[index]]}, which this tokenizer cannot keep as text.")
    return ids, offsets


def token_ids(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """The ids that `tokenise` gives, faster, and while other threads run."""
    if QUOTE in text:
        return tokenise(tokenizer, text)[0]
    return _backend_for(tokenizer, text).encode_batch_fast([text], add_special_tokens=False)[0].ids


def _backend_for(tokenizer: PreTrainedTokenizerBase, text: str) -> Tokenizer:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError("The text holds half of a surrogate pair, which is not valid Unicode.") from error
    if not tokenizer.is_fast:
        raise UserError("The model's tokenizer does not report where tokens lie. It needs a tokenizer.json.")
    # Calling the tokenizer itself costs more. Like it, reset what an earlier call left switched on.
    backend = tokenizer.backend_tokenizer
    if backend.truncation or backend.padding:
        backend.no_truncation()
        backend.no_padding()
    return backend


@lru_cache(maxsize=8)
def _quote_reader(tokenizer: PreTrainedTokenizerBase) -> tuple[Tokenizer, dict[int, str]]:
    """A copy that drops QUOTE after it has picked out the added tokens and before it splits the rest; those tokens."""
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    steps = [{"type": "Replace", "pattern": {"String": QUOTE}, "content": ""}, spec["normalizer"]]
    spec |= {"normalizer": {"type": "Sequence", "normalizers": list(filter(None, steps))}}
    for token in spec["added_tokens"]:
        token["normalized"] = False
    reader = Tokenizer.from_str(json.dumps(spec | {"truncation": None, "padding": None}))
    return reader, {token["id"]: token["content"] for token in spec["added_tokens"]}


@lru_cache(maxsize=8)
def _adds_bos(tokenizer: PreTrainedTokenizerBase) -> bool:
    return tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]


def missing_bos(tokenizer: PreTrainedTokenizerBase, ids: list[int]) -> list[int]:
    """What goes before raw text: the BOS that the tokenizer would add, unless the text has its own."""
    return [tokenizer.bos_token_id] if _adds_bos(tokenizer) and ids[:1] != [tokenizer.bos_token_id] else []
