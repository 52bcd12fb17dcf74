"""Runs groups of requests and queries on a pool's servers. Everything here runs on the pool's event loop."""

import asyncio
import json
import math
import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from relax_core.builtin.sglang.images import Pictures
from relax_core.builtin.sglang.replies import PLAIN_SAMPLING, Answer, Protocol, Reply, UnknownWeights, body_of
from relax_core.builtin.sglang.steward import SglangSteward
from relax_core.interfaces.bridge import read_model_config
from relax_core.interfaces.engine import Completion, Query, Request, Scores
from relax_core.job import Job
from relax_core.modeling.heads import NEVER
from relax_core.serving.router import Affinity, Router
from relax_core.serving.server import Server, ServerError

# Scores stop allowing for the padding rows once these have had so little chance at so many positions in a row.
NEGLIGIBLE, ENOUGH_POSITIONS = 1e-5, 256


class Calls:
    def __init__(self, job: Job, router: Router, steward: SglangSteward) -> None:
        self._router, self._steward = router, steward
        config = read_model_config(job.model_path)
        text, tokens = config.get("text_config") or config, job.model.vocab_size
        # The bias keeps the head's padding rows out, as the trainer does.
        padding = dict.fromkeys(range(tokens, text.get("vocab_size", 0)), NEVER)
        sampling = json.dumps(PLAIN_SAMPLING | ({"logit_bias": padding} if padding else {}), separators=(",", ":"))[
            1:-1
        ]
        self._padding, self._telling_positions = list(padding), 0.0
        experts = job.model.experts if job.replays_routing else None
        self._protocol = Protocol(sampling, steward.version_of, experts, text.get("num_hidden_layers", 0))

    async def sample(self, group: Sequence[tuple[Request, Future[Completion]]], affinity: Affinity) -> None:
        """The requests have one prompt."""
        waiting = {Reply(request, self._protocol): future for request, future in group}
        first = group[0][0]

        async def extend(*servers: Server) -> None:
            if not (replies := list(waiting)):
                return
            for reply in replies:
                if pictures.would_misread(reply.ids):
                    reply.restart()
            fields = pictures.fields(len(replies)) | ({"return_routed_experts": True} if self._protocol.experts else {})
            answers = await self._generate(
                servers, len(replies), fields, lambda all: body_of(pictures.prompt, replies, all)
            )
            for reply, (answer, prefill) in zip(replies, answers, strict=True):
                pictures.check(prefill or answer)
                try:
                    reply.extend(answer, prefill)
                except UnknownWeights as error:
                    self._router.drop(servers[0], error)
                    raise
                if completion := reply.completion():
                    waiting.pop(reply).set_result(completion)
                elif _was_aborted(answer):
                    affinity.clear()  # Its cache is gone, and another server may be less busy by now.

        try:
            pictures = await asyncio.to_thread(Pictures, first) if first.media else Pictures(first)
            while waiting:
                await self._router.run(extend, affinity, len(waiting))
        except Exception as error:
            for future in waiting.values():
                future.set_exception(error)

    async def score(self, group: Sequence[tuple[Query, Future[Scores]]], affinity: Affinity) -> None:
        waiting = list(group)

        async def read(*servers: Server) -> None:
            queries, padding = [query for query, _ in waiting], self._padding
            fields = {
                "input_ids": [query.ids.tolist() for query in queries],
                "sampling_params": {
                    "max_new_tokens": 1,
                    "temperature": 1.0,
                    "top_p": 1.0,
                    "top_k": -1,
                    **PLAIN_SAMPLING,
                },
                "return_logprob": True,
                # The first token that SGLang reports has no log-prob.
                "logprob_start_len": [query.start - 1 for query in queries],
                "token_ids_logprob": [[*query.candidates, *padding] or [0] for query in queries],
            }
            answers = await self._generate(servers, len(queries), fields, lambda all: json.dumps(all).encode())
            for (query, future), (answer, prefill) in zip(list(waiting), answers, strict=True):
                if not _was_aborted(answer):
                    future.set_result(self._scores(query, (prefill or answer)["meta_info"], len(padding)))
            waiting[:] = [pair for pair in waiting if not pair[1].done()]

        try:
            while waiting:
                await self._router.run(read, affinity, len(waiting))
        except Exception as error:
            for _, future in waiting:
                if not future.done():
                    future.set_exception(error)

    def _scores(self, query: Query, about: Answer, padding: int) -> Scores:
        """Without the head's padding rows, which SGLang counts in its softmax."""
        own = np.array([entry[0] for entry in about["input_token_logprobs"][1:]], np.float64)
        asked = [*about["input_token_ids_logprobs"][1:], *about["output_token_ids_logprobs"]]
        if len(own) != len(query.ids) - query.start or len(asked) != len(own) + 1:
            raise ServerError("The server's answer lacks the log-prob of some token.")
        table, count = np.array([[entry[0] for entry in row] for row in asked], np.float64), len(query.candidates)
        kept = np.log1p(-np.exp(table[:, count : count + padding]).sum(1))
        # Asking for them multiplies an answer's size, and a trained model gives them next to nothing.
        self._telling_positions += len(kept) if kept.min() > -NEGLIGIBLE else -math.inf
        if self._telling_positions >= ENOUGH_POSITIONS:
            self._padding = []
        return Scores((own - kept[:-1]).astype(np.float32), (table[-1, :count] - kept[-1]).astype(np.float32))

    async def _generate(
        self, servers: Sequence[Server], count: int, fields: dict[str, Any], body: Callable[[dict[str, Any]], bytes]
    ) -> list[tuple[Answer, Answer | None]]:
        """For each request, the answer, and that of the prefill server if there is one."""
        fields = fields | self._steward.delivery.request_fields
        if len(servers) == 1:
            return [(answer, None) for answer in await servers[0].post_bytes("/generate", body(fields))]
        _, prefill = servers
        data = body(fields | {
            "bootstrap_host": [urlsplit(prefill.url).hostname] * count,
            "bootstrap_port": [prefill.settings["disaggregation_bootstrap_port"]] * count,
            "bootstrap_room": [secrets.randbits(63) for _ in range(count)],
        })  # fmt: skip
        calls = [asyncio.create_task(server.post_bytes("/generate", data)) for server in servers]
        try:
            return list(zip(*await asyncio.gather(*calls), strict=True))
        finally:
            for call in calls:
                call.cancel()  # The other would wait for its partner until it times out.


def _was_aborted(answer: Answer) -> bool:
    return bool(answer["meta_info"]["finish_reason"]["type"] == "abort")
