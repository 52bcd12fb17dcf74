"""Shows rows as the model gets them, with the trained tokens marked."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise

import numpy as np
from transformers import PreTrainedTokenizerBase

from relax_core.interfaces.task import Preview
from relax_core.samples import Sample

TRAINED, UNTRAINED, RESET = "\x1b[1;32m", "\x1b[2m", "\x1b[0m"
# A row's own escape codes must not reach the terminal.
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def as_json(previews: Iterable[Preview], tokenizer: PreTrainedTokenizerBase) -> Iterator[str]:
    """`text` is the row's last sample, which holds the whole conversation."""
    for number, row in enumerate(previews, 1):
        runs = [_runs(sample, tokenizer) for sample in row.samples]
        line = {
            "row": number,
            "text": "".join(text for text, _ in runs[-1]) if runs else "",
            "trained": [text for pieces in runs for text, trained in pieces if trained],
        }
        yield json.dumps(line | ({"note": row.note} if row.note else {}))


def as_text(previews: Iterable[Preview], tokenizer: PreTrainedTokenizerBase, *, colour: bool) -> Iterator[str]:
    mark: Callable[[str, bool], str] = _coloured if colour else lambda text, trained: f"⟦{text}⟧" if trained else text
    for row in previews:
        if not row.samples:
            yield f"--- {row.place}: left out, {row.note}\n"
        for sample in row.samples:
            yield f"--- {row.place}: {sample.steps} of {len(sample.ids)} tokens trained" + (
                row.note and f", {row.note}"
            )
            pieces = _runs(sample, tokenizer)
            yield "".join(mark(CONTROL.sub(lambda m: repr(m[0])[1:-1], text), trained) for text, trained in pieces)


def _coloured(text: str, trained: bool) -> str:
    return f"{TRAINED}{text.replace(chr(10), '↵' + chr(10))}{RESET}" if trained else f"{UNTRAINED}{text}{RESET}"


def _runs(sample: Sample, tokenizer: PreTrainedTokenizerBase) -> list[tuple[str, bool]]:
    """Each stretch is decoded behind the token before it, since some tokenizers drop a text's leading space."""
    edges = [0, *(np.flatnonzero(np.diff(sample.trained)) + 1).tolist(), len(sample.ids)]
    runs = []
    for start, end in pairwise(edges):
        lead = max(start - 1, 0)
        before, text = (tokenizer.decode(sample.ids[lead:stop].tolist()) for stop in (start, end))
        runs.append((text[len(before) :], bool(sample.trained[start])))
    return runs
