"""From a request to SGLang's /generate, and from its answers to a completion."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from relax_core.builtin.sglang.server import ServerError
from relax_core.interfaces.engine import Completion, Request
from relax_core.modeling.heads import NEVER

# Spelled out, so that neither the model's generation config nor the server's defaults count.
PLAIN_SAMPLING = {
    "top_p": 1.0, "top_k": -1, "min_p": 0.0,
    "repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0,
}  # fmt: skip


class UnknownWeights(ServerError):
    """The server sampled from weights that this run did not give it."""


def common_sampling(vocab_size: int, head_rows: int) -> str:
    """The JSON members that all requests share. The bias keeps the head's padding rows out, as the trainer does."""
    padding = {"logit_bias": dict.fromkeys(range(vocab_size, head_rows), NEVER)} if head_rows > vocab_size else {}
    return json.dumps(PLAIN_SAMPLING | padding)[1:-1]


class Reply:
    """It may take several calls: SGLang also stops when aborted, and at end tokens that the request does not name.

    SGLang keys its noise by seed and position, so the next call goes on as the first would have.
    """

    def __init__(self, request: Request) -> None:
        self._request = request
        self._ids: list[int] = []
        self._logprobs: list[float] = []
        self._versions: list[int] = []

    def body(self, common: str) -> bytes:
        request = self._request
        sampling = {
            "max_new_tokens": request.max_tokens - len(self._ids),
            "temperature": request.temperature,
            "sampling_seed": request.seed,
            "stop_token_ids": list(request.stop_ids),
            "ignore_eos": not request.stop_ids,
        }
        ids = request.prompt.tolist() + self._ids
        parameters = f"{json.dumps(sampling)[:-1]},{common}}}"
        return f'{{"input_ids":{ids},"return_logprob":true,"sampling_params":{parameters}}}'.encode()

    def extend(self, answer: dict[str, Any], versions: Mapping[str, int]) -> None:
        """Take all of an answer or none. `versions` has the number of each label that the run gave its weights."""
        about, ids = answer["meta_info"], answer.get("output_ids")
        if not ids:
            raise ServerError(f"The server sampled nothing: {about.get('finish_reason')}")
        logprobs = [entry[0] for entry in about["output_token_logprobs"]]
        spans: list[int] = []
        for span in about["weight_versions"]:
            if span["version"] not in versions:
                raise UnknownWeights(f"The server has the weights {span['version']!r}, which are not this run's.")
            spans += [versions[span["version"]]] * (span["end"] - span["start"])
        if not len(ids) == len(logprobs) == len(spans) or None in logprobs:
            raise ServerError("The server's answer lacks a log-prob or a weight version for some token.")
        self._ids += ids
        self._logprobs += logprobs
        self._versions += spans

    def completion(self) -> Completion | None:
        stopped = self._ids[-1] in self._request.stop_ids
        if not stopped and len(self._ids) < self._request.max_tokens:
            return None
        ids, versions = np.array(self._ids, np.int32), np.array(self._versions, np.int32)
        return Completion(ids, np.array(self._logprobs, np.float32), versions, "stop" if stopped else "length")
