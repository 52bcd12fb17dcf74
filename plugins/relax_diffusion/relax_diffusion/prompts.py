"""The rows of an image task."""

from collections.abc import Sequence

import numpy as np

from relax_core import UserError
from relax_core.data.rows import Row
from relax_core.job import Job
from relax_core.samples import Ids
from relax_diffusion.model import MAX_PROMPT_TOKENS


class PromptLimit:
    """Leaves out the prompts that are too long, where a pipeline would cut them, and lists them in `overlong`."""

    def __init__(self, job: Job) -> None:
        self._tokenizer = job.model.tokenizer
        self.limit = min(job.config.data.max_prompt_tokens or MAX_PROMPT_TOKENS, MAX_PROMPT_TOKENS)
        self.overlong: list[Row] = []

    def ids(self, row: Row) -> Ids:
        if not isinstance(row.prompt, str):
            raise UserError(f"{row.place}: an image's prompt must be plain text, with no messages or media.")
        return np.array(self._tokenizer.encode(row.prompt, add_special_tokens=False), np.int32)

    def kept(self, rows: Sequence[Row]) -> list[Row]:
        kept: list[Row] = []
        for row in rows:
            (kept if len(self.ids(row)) <= self.limit else self.overlong).append(row)
        if rows and not kept:
            raise UserError(
                f"Every prompt from {rows[0].place} on is longer than {self.limit} tokens. "
                f"data.max_prompt_tokens may be up to {MAX_PROMPT_TOKENS}."
            )
        return kept
