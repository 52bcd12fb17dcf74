"""For bridges that run transformers' own classes: loading a network, and swapping its attention."""

import sys
import warnings
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel
from transformers.utils.logging import disable_progress_bar, get_verbosity, set_verbosity, set_verbosity_error

from relax_core.errors import UserError, describe
from relax_core.interfaces.bridge import Attention

# A decoder with this attention implementation takes an `Attention` as its argument `relax_attention`.
SWAPPED = "relax"


def _swapped_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None,
    *, relax_attention: Attention, scaling: float | None = None, sliding_window: int | None = None,
    softcap: float | None = None, **others: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    if attention_mask is not None or others.get("s_aux") is not None or len(query) > 1:
        raise NotImplementedError("it has attention masks or sinks of its own")
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    scale = q.shape[-1] ** -0.5 if scaling is None else scaling
    return relax_attention(module, q, k, v, float(scale), sliding_window or 0, float(softcap or 0))[None], None


AttentionInterface.register(SWAPPED, _swapped_attention)
# transformers' experts look up torch's version through a cache, which the compiler may safely trace past.
warnings.filterwarnings("ignore", "Dynamo detected a call to a `functools.lru_cache`-wrapped function at 'moe.py")


def load_network(loader: Any, path: str, *, may_lack: str = "", **settings: Any) -> tuple[PreTrainedModel, bool]:
    """The network, and whether the weight `may_lack` is new."""
    if not sys.stderr.isatty():
        disable_progress_bar()  # For saving too. Its environment variable counts only before the import.
    verbosity = get_verbosity()
    set_verbosity_error()  # Its report of missing weights is replaced by the check below.
    try:
        network, report = loader.from_pretrained(
            path, dtype="auto", use_safetensors=True, trust_remote_code=False, use_kernels=False,
            output_loading_info=True, **settings,
        )  # fmt: skip
    except Exception as error:
        raise UserError(f"model.path: the weights of {path} do not load. {describe(error)}") from error
    finally:
        set_verbosity(verbosity)
    if missing := sorted(set(report["missing_keys"]) - {may_lack}):
        raise UserError(f"model.path: {path} lacks {len(missing)} of the model's weights, such as {missing[0]}.")
    return network, may_lack in report["missing_keys"]
