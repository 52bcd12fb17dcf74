"""Replies and episodes that are sampled but not yet trained, as JSON for a checkpoint."""

from base64 import b64decode, b64encode
from dataclasses import replace
from typing import Any

import numpy as np

from relax_core.interfaces.agent import Episode
from relax_core.interfaces.engine import Completion
from relax_core.samples import Sample

ARRAYS = {"ids": "<i4", "logprobs": "<f4", "versions": "<i4"}


def encoded(done: Completion | Episode) -> dict[str, Any] | None:
    """None for an episode with media, which is played again rather than have its pixels stored."""
    if isinstance(done, Completion):
        return _encoded_completion(done)
    if any(sample.media for sample in done.samples):
        return None
    samples = [
        list(map(_encoded_array, (s.ids, s.trained, s.signals["sampler_logp"], s.experts))) for s in done.samples
    ]
    return vars(done) | {"samples": samples, "completion": _encoded_completion(done.completion)}


def decoded(saved: dict[str, Any]) -> Completion | Episode:
    if "samples" not in saved:
        return _decoded_completion(saved)
    arrays = (map(_decoded_array, sample) for sample in saved["samples"])
    samples = [Sample(ids, trained, {"sampler_logp": logp}, (), experts) for ids, trained, logp, experts in arrays]
    return replace(Episode(**saved), samples=samples, completion=_decoded_completion(saved["completion"]))


def _encoded_array(array: np.ndarray | None) -> list[Any] | None:
    return None if array is None else [array.dtype.str, array.shape, b64encode(array.tobytes()).decode()]


def _decoded_array(saved: list[Any] | None) -> Any:
    return saved and np.frombuffer(b64decode(saved[2]), saved[0]).reshape(saved[1]).copy()


def _encoded_completion(completion: Completion) -> dict[str, Any]:
    arrays = {name: np.asarray(getattr(completion, name), dtype).tobytes() for name, dtype in ARRAYS.items()}
    saved = vars(completion) | {name: b64encode(data).decode() for name, data in arrays.items()}
    return saved | {"experts": _encoded_array(completion.experts)}


def _decoded_completion(saved: dict[str, Any]) -> Completion:
    saved = saved | {name: np.frombuffer(b64decode(saved[name]), dtype).copy() for name, dtype in ARRAYS.items()}
    return Completion(**saved | {"experts": _decoded_array(saved.get("experts"))})
