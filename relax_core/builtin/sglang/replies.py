"""From a group's requests to one call of SGLang's /generate, and from its answers to completions."""

import base64
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from relax_core.interfaces.bridge import Experts
from relax_core.interfaces.engine import Completion, Request
from relax_core.serving.server import ServerError

# Spelled out, so that neither the model's generation config nor the server's defaults count.
PLAIN_SAMPLING = {"min_p": 0.0, "repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
# SGLang gives the log-probs of a nucleus only under a top-k, which must stay below its limit of 4,096.
LARGEST_NUCLEUS = 4000
NUCLEUS_FIELDS = {
    "return_sampling_mask": True,
    "return_flat_raw_sampling_mask": True,
    "return_flat_raw_sampling_mask_b64": True,
}

Answer = dict[str, Any]


class UnknownWeights(ServerError):
    """The server sampled from weights that this run did not give it."""


@dataclass(frozen=True)
class Protocol:
    """What all calls of one engine have in common."""

    sampling: str  # JSON members
    version_of: Callable[[str], int | None]
    experts: Experts | None  # if they are asked for
    blocks: int


def cuts_nucleus(request: Request) -> bool:
    return request.top_p < 1 and request.temperature > 0


class Reply:
    """It may take several calls: SGLang also stops when aborted, and at end tokens that the request does not name.

    SGLang keys its noise by seed and position, so the next call goes on as the first would have.
    """

    def __init__(self, request: Request, protocol: Protocol) -> None:
        self.request, self._protocol = request, protocol
        self.restart()

    def restart(self) -> None:
        self.ids: list[int] = []
        self._logprobs: list[float] = []
        self._versions: list[int] = []
        self._experts: np.ndarray | None = None

    def sampling(self) -> str:
        request = self.request
        own = {
            "max_new_tokens": request.max_tokens - len(self.ids),
            "temperature": request.temperature,
            "top_p": request.top_p if cuts_nucleus(request) else 1.0,
            "top_k": LARGEST_NUCLEUS if cuts_nucleus(request) else -1,
            "sampling_seed": request.seed,
            "stop_token_ids": list(request.stop_ids),
            "ignore_eos": not request.stop_ids,
        }
        return f"{json.dumps(own)[:-1]},{self._protocol.sampling}}}"

    def extend(self, answer: Answer, prefill: Answer | None) -> None:
        """Take all of an answer or none. `prefill` is that of the server which read the prompt, if another did."""
        about, ids = answer["meta_info"], answer.get("output_ids")
        if not ids:
            if about["finish_reason"]["type"] == "abort":
                return
            raise ServerError(f"The server sampled nothing: {about['finish_reason']}")
        if cuts_nucleus(self.request):
            logprobs = _array(about.get("output_token_sampling_logprobs_flat_b64"), np.float32).tolist()
        else:
            logprobs = [entry[0] for entry in about["output_token_logprobs"]]
        versions: list[int] = []
        for span in about["weight_versions"]:
            if (version := self._protocol.version_of(span["version"])) is None:
                raise UnknownWeights(f"The server has the weights {span['version']!r}, which are not this run's.")
            versions += [version] * (span["end"] - span["start"])
        if not len(ids) == len(logprobs) == len(versions) or None in logprobs:
            raise ServerError("The server's answer lacks a log-prob or a weight version for some token.")
        if experts := self._protocol.experts:
            self._note_experts([each["meta_info"] for each in (prefill, answer) if each], experts, len(ids))
        self.ids += ids
        self._logprobs += logprobs
        self._versions += versions

    def completion(self) -> Completion | None:
        stopped = bool(self.ids) and self.ids[-1] in self.request.stop_ids
        if not stopped and len(self.ids) < self.request.max_tokens:
            return None
        ids, versions = np.array(self.ids, np.int32), np.array(self._versions, np.int32)
        logprobs = np.array(self._logprobs, np.float32)
        return Completion(ids, logprobs, versions, "stop" if stopped else "length", self._experts)

    def _note_experts(self, abouts: list[Answer], experts: Experts, new_tokens: int) -> None:
        """A token keeps the experts that it had when it was first read."""
        flat = np.concatenate([_array(about.get("routed_experts"), np.int32) for about in abouts])
        rows = flat.reshape(-1, self._protocol.blocks, experts.top_k)[:, list(experts.layers)]
        rows = rows.astype(np.uint8 if experts.count <= 256 else np.int16)
        if len(rows) == len(self.request.prompt) + len(self.ids) + new_tokens - 1:
            earlier = rows[:0] if self._experts is None else self._experts
            self._experts = np.concatenate([earlier, rows[len(earlier) :]])
        elif abouts[-1]["finish_reason"]["type"] != "abort":
            raise ServerError("The server's answer lacks the experts of some token.")


def body_of(prompt: list[int], replies: list[Reply], fields: dict[str, Any]) -> bytes:
    """The prompt is written out once, since that is most of the work."""
    start = json.dumps(prompt, separators=(",", ":"))[:-1]
    ids = ",".join(f"{start}{''.join(f',{token}' for token in reply.ids)}]" for reply in replies)
    fields = fields | {"return_logprob": True} | (NUCLEUS_FIELDS if cuts_nucleus(replies[0].request) else {})
    sampling = ",".join(reply.sampling() for reply in replies)
    return f'{{"input_ids":[{ids}],"sampling_params":[{sampling}],{json.dumps(fields)[1:]}'.encode()


def _array(text: str | None, dtype: type) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text or ""), dtype)
