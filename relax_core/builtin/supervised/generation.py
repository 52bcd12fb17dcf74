"""Lets the model write the last reply of held-out rows itself, for a person or a script to judge."""

from collections.abc import Sequence
from contextlib import closing

import numpy as np

from relax_core import UserError
from relax_core.builtin.handover import Handover
from relax_core.interfaces.backend import Backend
from relax_core.interfaces.engine import Request
from relax_core.job import Job
from relax_core.samples import Sample


class ReplyWriter:
    def __init__(self, job: Job, max_tokens: int) -> None:
        self._job, self._max_tokens = job, max_tokens
        self._handover = Handover(job)
        if job.uses_media and not self._handover.engines.reads_media:
            raise UserError(f"The rows may have media, but the engine {job.config.engine['name']} reads only text.")

    def write(self, samples: Sequence[Sample], backend: Backend) -> list[dict[str, str]]:
        """Greedy replies. The engine lives only for this call, so that training has its memory back."""
        requests = list(map(self._request, samples))
        longest = max((len(request.prompt) + request.max_tokens for request in requests), default=2)
        with self._handover.sampling([backend]), closing(self._handover.engines.start(self._job, longest)) as engine:
            with engine.paused():
                self._handover.push(backend, engine, 0)
            replies = [future.result() for future in engine.submit(requests)]
            self._job.ranks.gather([])  # Ranks may share servers, which end with the first one's engine.
            self._handover.offload()
        decode = self._job.model.tokenizer.decode
        return [
            {
                "prompt": decode(request.prompt.tolist()),
                "reference": decode(sample.ids[len(request.prompt) :][sample.trained[len(request.prompt) :]].tolist()),
                "prediction": decode(reply.ids.tolist()[: -1 if reply.stop == "stop" else None]),
                "stop": reply.stop,
            }
            for sample, request, reply in zip(samples, requests, replies, strict=True)
        ]

    def _request(self, sample: Sample) -> Request:
        start = int(np.flatnonzero(sample.trained[1:] & ~sample.trained[:-1])[-1]) + 1
        room = (self._job.model.context_length or start + self._max_tokens) - start
        media = [(first, part) for first, part in sample.media if first < start]
        stop_ids = self._job.stop_ids
        return Request(sample.ids[:start], min(self._max_tokens, room), 0, 0.0, stop_ids=stop_ids, media=media)
