"""Replies that are sampled but not yet trained, as JSON for a checkpoint."""

from base64 import b64decode, b64encode
from typing import Any

import numpy as np

from relax_core.interfaces.engine import Completion

ARRAYS = {"ids": "<i4", "logprobs": "<f4", "versions": "<i4"}


def encoded(completion: Completion) -> dict[str, Any]:
    arrays = {name: np.asarray(getattr(completion, name), dtype).tobytes() for name, dtype in ARRAYS.items()}
    saved = vars(completion) | {name: b64encode(data).decode() for name, data in arrays.items()}
    del saved["experts"]
    if (experts := completion.experts) is not None:
        saved["experts"] = [experts.dtype.str, experts.shape, b64encode(experts.tobytes()).decode()]
    return saved


def decoded(saved: dict[str, Any]) -> Completion:
    saved = saved | {name: np.frombuffer(b64decode(saved[name]), dtype).copy() for name, dtype in ARRAYS.items()}
    if "experts" in saved:
        dtype, shape, data = saved["experts"]
        saved["experts"] = np.frombuffer(b64decode(data), dtype).reshape(shape)
    return Completion(**saved)
