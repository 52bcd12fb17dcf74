"""A request while it is being sampled."""

from concurrent.futures import Future

import numpy as np

from relax_core.interfaces.engine import Completion, Request
from relax_core.media import keyed, position_shift
from relax_core.samples import Ids


class Sequence:
    def __init__(self, request: Request) -> None:
        if any(start + media.slots[-1] >= len(request.prompt) - 1 for start, media in request.media):
            raise ValueError("A prompt must have a token after its media.")
        self.request = request
        self.shift = position_shift(request.media)
        self.future: Future[Completion] = Future()
        self.length = len(request.prompt)
        self.ids = np.concatenate([request.prompt, np.zeros(request.max_tokens, np.int32)])
        # Where in the KV cache each token lies, for all but the last, which is the next to be read.
        self.cells = np.zeros(len(self.ids), np.int32)
        self._logprobs: list[float] = []
        self._versions: list[int] = []
        self._stopped = False
        self._experts: list[np.ndarray] = []
        self._routed = 0

    @property
    def cached_ids(self) -> Ids:
        """The slots of media are negative."""
        return keyed(self.ids[: self.length - 1], self.request.media)

    @property
    def room(self) -> int:
        return len(self.ids) - self.length

    @property
    def finished(self) -> bool:
        return self._stopped or not self.room

    def extend(self, tokens: list[int], logprobs: list[float], version: int) -> None:
        """Take `tokens` up to the first stop token."""
        stop_ids = self.request.stop_ids
        count = len(tokens)
        if not stop_ids.isdisjoint(tokens):
            count = next(index for index, token in enumerate(tokens, 1) if token in stop_ids)
            self._stopped = True
        self.ids[self.length : self.length + count] = tokens[:count]
        self.length += count
        self._logprobs += logprobs[:count]
        self._versions += [version] * count

    def note_experts(self, experts: np.ndarray, start: int) -> None:
        """Those of the tokens from `start` on. A token that is read again keeps the experts that it had first."""
        if len(new := experts[self._routed - start : self.length - 1 - start]):
            self._experts.append(new)
            self._routed += len(new)

    def completion(self) -> Completion:
        return Completion(
            ids=self.ids[len(self.request.prompt) : self.length].copy(),
            logprobs=np.array(self._logprobs, np.float32),
            versions=np.array(self._versions, np.int32),
            stop="stop" if self._stopped else "length",
            experts=np.concatenate(self._experts) if self._experts else None,
        )
