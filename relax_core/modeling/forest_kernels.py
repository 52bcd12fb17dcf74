"""Flash attention over a packed forest, in Triton.

One compiled kernel serves every forest, and the backward pass uses no atomics, so it repeats exactly.
"""
# mypy: disable-error-code="no-untyped-def"

from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from relax_core.modeling.compiling import varies
from relax_core.modeling.forest import Forest
from relax_core.samples import upload

# The plan lists, for each block of queries, the blocks of keys that it sees wholly, and then those that it sees partly
# and must mask. Tiles divide these blocks.
BLOCK = tl.constexpr(64)
LOG2_E = tl.constexpr(1.4426950408889634)
# Finite, so that a row with nothing visible yet holds garbage that its first real score scales to 0, not NaN.
HIDDEN = tl.constexpr(-1e30)


@triton.jit
def product(a, b):
    return tl.dot(a, b, input_precision="ieee")


@triton.jit
def scaled_scores(products, scale, SOFTCAP: tl.constexpr):
    """Scores in base 2, and their slope in the products over log2(e)."""
    if SOFTCAP > 0:
        squashed = 2 * tl.sigmoid(products * (2 * scale / SOFTCAP)) - 1
        return squashed * (SOFTCAP * LOG2_E), (1 - squashed * squashed) * scale
    else:
        return products * (scale * LOG2_E), scale


@triton.jit
def softmax_step(scores, v, peak, total, weighted):
    """Fold one more tile of keys into a running softmax."""
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    weighted = tl.dot(weights.to(v.dtype), v, weighted * decay[:, None], input_precision="ieee")
    return new_peak, total * decay + tl.sum(weights, 1), weighted


@triton.jit
def _load(X, tokens, head, HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr):
    lanes = tl.arange(0, PADDED)[None, :]
    return tl.load(X + (tokens[:, None] * HEADS + head) * SIZE + lanes, mask=lanes < SIZE, other=0.0)


@triton.jit
def _store(X, tile, tokens, head, HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr):
    lanes = tl.arange(0, PADDED)[None, :]
    tl.store(X + (tokens[:, None] * HEADS + head) * SIZE + lanes, tile.to(X.dtype.element_ty), mask=lanes < SIZE)


@triton.jit
def _masked(scores, queries, keys, ENDS, POSITIONS, WINDOW: tl.constexpr, PARTLY: tl.constexpr):
    if PARTLY:
        scores = tl.where((keys <= queries) & (queries < tl.load(ENDS + keys)), scores, HIDDEN)
    if WINDOW > 0:
        scores = tl.where(tl.load(POSITIONS + queries) - tl.load(POSITIONS + keys) < WINDOW, scores, HIDDEN)
    return scores


@triton.jit
def _tile_start(BLOCKS, index, TILE: tl.constexpr):
    """The first token of a tile, counting through a list of blocks."""
    entry = index // (BLOCK // TILE)
    return (tl.load(BLOCKS + entry) - entry) * BLOCK + index * TILE


@triton.jit
def _key_steps(STARTS, query, WINDOW: tl.constexpr, STEP: tl.constexpr, PARTLY: tl.constexpr):
    """The stretch of the plan that this query's block goes through."""
    plan = STARTS + query // BLOCK * 2 + PARTLY
    start, end = tl.load(plan), tl.load(plan + 1)
    if WINDOW > 0 and not PARTLY:
        # Blocks that are seen wholly lie on one path, so all but the last few are past the window.
        start = tl.maximum(start, end - (WINDOW + BLOCK - 2) // BLOCK)
    return start * (BLOCK // STEP), end * (BLOCK // STEP)


@triton.jit
def _reach(POSITIONS, start, end, position):
    """One past the last token from `start` to `end` that lies before `position`."""
    reach = start
    for first in range(start, end, 1024):
        tokens = first + tl.arange(0, 1024)
        is_before = tl.load(POSITIONS + tokens, mask=tokens < end, other=position) < position
        reach = tl.maximum(reach, tl.max(tl.where(is_before, tokens + 1, 0)))
    return reach


@triton.jit
def _forward(
    Q, K, V, ENDS, POSITIONS, STARTS, COLUMNS, ORDER, OUT, LSE, length, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    first, head = _tile_start(ORDER, tl.program_id(1), TILE), tl.program_id(0)
    kv_head, rows = head // (HEADS // KV_HEADS), first + tl.arange(0, TILE)
    q = _load(Q, rows, head, HEADS, SIZE, PADDED)
    peak, total = tl.full([TILE], HIDDEN, tl.float32), tl.zeros([TILE], tl.float32)
    weighted = tl.zeros([TILE, PADDED], tl.float32)
    for PARTLY in tl.static_range(2):
        start, end = _key_steps(STARTS, first, WINDOW, STEP, PARTLY)
        for step in range(start, end):
            keys = _tile_start(COLUMNS, step, STEP) + tl.arange(0, STEP)
            k = _load(K, keys, kv_head, KV_HEADS, SIZE, PADDED)
            scores, _ = scaled_scores(product(q, tl.trans(k)), scale, SOFTCAP)
            scores = _masked(scores, rows[:, None], keys[None, :], ENDS, POSITIONS, WINDOW, PARTLY)
            v = _load(V, keys, kv_head, KV_HEADS, SIZE, PADDED)
            peak, total, weighted = softmax_step(scores, v, peak, total, weighted)
    _store(OUT, weighted / total[:, None], rows, head, HEADS, SIZE, PADDED)
    tl.store(LSE + head * length + rows, peak + tl.log2(total))


@triton.jit
def _backward_queries(
    Q, K, V, ENDS, POSITIONS, STARTS, COLUMNS, ORDER, OUT, LSE, D_OUT, DELTA, D_Q, length, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    first, head = _tile_start(ORDER, tl.program_id(1), TILE), tl.program_id(0)
    kv_head, rows = head // (HEADS // KV_HEADS), first + tl.arange(0, TILE)
    q, d_out = _load(Q, rows, head, HEADS, SIZE, PADDED), _load(D_OUT, rows, head, HEADS, SIZE, PADDED)
    delta = tl.sum(_load(OUT, rows, head, HEADS, SIZE, PADDED).to(tl.float32) * d_out.to(tl.float32), 1)
    tl.store(DELTA + head * length + rows, delta)
    lse = tl.load(LSE + head * length + rows)
    d_q = tl.zeros([TILE, PADDED], tl.float32)
    for PARTLY in tl.static_range(2):
        start, end = _key_steps(STARTS, first, WINDOW, STEP, PARTLY)
        for step in range(start, end):
            keys = _tile_start(COLUMNS, step, STEP) + tl.arange(0, STEP)
            k, v = _load(K, keys, kv_head, KV_HEADS, SIZE, PADDED), _load(V, keys, kv_head, KV_HEADS, SIZE, PADDED)
            scores, slope = scaled_scores(product(q, tl.trans(k)), scale, SOFTCAP)
            scores = _masked(scores, rows[:, None], keys[None, :], ENDS, POSITIONS, WINDOW, PARTLY)
            d_products = tl.exp2(scores - lse[:, None]) * (product(d_out, tl.trans(v)) - delta[:, None]) * slope
            d_q += product(d_products.to(k.dtype), k)
    _store(D_Q, d_q, rows, head, HEADS, SIZE, PADDED)


@triton.jit
def _backward_keys(
    Q, K, V, ENDS, POSITIONS, ORDER, LSE, D_OUT, DELTA, D_K, D_V, length, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    GROUP: tl.constexpr = HEADS // KV_HEADS
    OWN: tl.constexpr = TILE // STEP
    first, kv_head = _tile_start(ORDER, tl.program_id(1), TILE), tl.program_id(0)
    keys = first + tl.arange(0, TILE)
    k, v = _load(K, keys, kv_head, KV_HEADS, SIZE, PADDED), _load(V, keys, kv_head, KV_HEADS, SIZE, PADDED)
    d_k, d_v = tl.zeros([TILE, PADDED], tl.float32), tl.zeros([TILE, PADDED], tl.float32)
    # The queries that see a key are its descendants, which lie right behind it. After the keys' own tile come
    # `whole` steps that see all of them, and then some that see a part.
    ends = tl.load(ENDS + keys)
    end = tl.max(ends)
    if WINDOW > 0:
        end = _reach(POSITIONS, first, end, tl.max(tl.load(POSITIONS + keys)) + WINDOW)
    steps, whole = tl.cdiv(end - first, STEP), tl.maximum((tl.minimum(tl.min(ends), end) - first) // STEP - OWN, 0)
    for PARTLY in tl.static_range(2):
        for part in range((steps - whole if PARTLY else whole) * GROUP):
            visit = part // GROUP
            step = visit + (tl.where(visit < OWN, 0, whole) if PARTLY else OWN)
            head, queries = (kv_head - visit) * GROUP + part, first + step * STEP + tl.arange(0, STEP)
            q = _load(Q, queries, head, HEADS, SIZE, PADDED)
            d_out = _load(D_OUT, queries, head, HEADS, SIZE, PADDED)
            scores, slope = scaled_scores(product(k, tl.trans(q)), scale, SOFTCAP)
            scores = _masked(scores, queries[None, :], keys[:, None], ENDS, POSITIONS, WINDOW, PARTLY)
            weights = tl.exp2(scores - tl.load(LSE + head * length + queries)[None, :])
            if VALUES:
                d_v += product(weights.to(q.dtype), d_out)
            if KEYS:
                delta = tl.load(DELTA + head * length + queries)
                d_k += product((weights * (product(v, tl.trans(d_out)) - delta[None, :]) * slope).to(q.dtype), q)
    if KEYS:
        _store(D_K, d_k, keys, kv_head, KV_HEADS, SIZE, PADDED)
    if VALUES:
        _store(D_V, d_v, keys, kv_head, KV_HEADS, SIZE, PADDED)


def head_constants(q: Tensor, k: Tensor, window: int, softcap: float) -> dict[str, Any]:
    size = q.shape[2]
    padded = max(16, triton.next_power_of_2(size))
    return {
        "HEADS": q.shape[1], "KV_HEADS": k.shape[1], "SIZE": size, "PADDED": padded,
        "WINDOW": window, "SOFTCAP": softcap,
    }  # fmt: skip


class Tiling(NamedTuple):
    """A program owns `TILE` tokens, and goes through those that they meet `STEP` at a time."""

    TILE: int
    STEP: int
    num_warps: int
    num_stages: int


# By the bytes of a number and the largest head: what fits the registers and the shared memory of an H100.
# The gradients of a wide head's keys and values do not fit together, so each has its own pass.
TILINGS = {
    (2, 128): {"out": Tiling(64, 64, 4, 3), "q": Tiling(64, 64, 4, 2), "kv": Tiling(64, 64, 4, 2)},
    (2, 256): {
        "out": Tiling(64, 32, 4, 2), "q": Tiling(64, 32, 4, 2), "k": Tiling(64, 32, 4, 2), "v": Tiling(64, 32, 4, 2),
    },
    (2, 512): {
        "out": Tiling(64, 32, 8, 2), "q": Tiling(64, 16, 8, 2), "k": Tiling(64, 16, 8, 2), "v": Tiling(64, 32, 8, 2),
    },
    (4, 128): dict.fromkeys(("out", "q", "kv"), Tiling(32, 32, 4, 1)),
    (4, 512): dict.fromkeys(("out", "q", "k", "v"), Tiling(16, 16, 8, 1)),
}  # fmt: skip


def _tilings(q: Tensor) -> dict[str, Tiling]:
    """For each pass, by what it computes."""
    for (number_bytes, size), tilings in TILINGS.items():
        if number_bytes == q.element_size() and q.shape[2] <= size:
            return tilings
    raise ValueError(f"The attention kernels take no heads of size {q.shape[2]} in {q.dtype}.")


@torch.library.custom_op("relax::forest_attention", mutates_args=())
def forest_attention(
    q: Tensor, k: Tensor, v: Tensor, plan: list[Tensor], scale: float, window: int, softcap: float
) -> tuple[Tensor, Tensor]:
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    length, heads, _ = q.shape
    if q.numel() >= 2**31:
        raise ValueError(f"{length} tokens are more than the attention kernel can index.")
    out, lse = _forward_shapes(q)
    constants = head_constants(q, k, window, softcap) | _tilings(q)["out"]._asdict()
    _forward[(heads, length // constants["TILE"])](q, k, v, *plan[:5], out, lse, length, scale, **constants)
    return out, lse


@torch.library.custom_op("relax::forest_attention_backward", mutates_args=())
def _forest_attention_backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, d_out: Tensor,
    plan: list[Tensor], scale: float, window: int, softcap: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    q, k, v, d_out = q.contiguous(), k.contiguous(), v.contiguous(), d_out.contiguous()
    (d_q, d_k, d_v), delta = _backward_shapes(q, k, v), torch.empty_like(lse)
    length, tilings, constants = len(q), _tilings(q), head_constants(q, k, window, softcap)
    _backward_queries[(q.shape[1], length // tilings["q"].TILE)](
        q, k, v, *plan[:5], out, lse, d_out, delta, d_q, length, scale, **constants, **tilings["q"]._asdict()
    )
    for name in tilings.keys() - {"out", "q"}:
        _backward_keys[(k.shape[1], length // tilings[name].TILE)](
            q, k, v, *plan[:2], plan[5], lse, d_out, delta, d_k, d_v, length, scale,
            **constants, **tilings[name]._asdict(), KEYS="k" in name, VALUES="v" in name,
        )  # fmt: skip
    return d_q, d_k, d_v


def _forward_shapes(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32)


def _backward_shapes(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, plan, *ctx.settings = inputs
    ctx.save_for_backward(q, k, v, *output, *plan)


def _differentiate(ctx: Any, d_out: Tensor, _: Tensor) -> tuple[Any, ...]:
    q, k, v, out, lse, *plan = ctx.saved_tensors
    gradients = _forest_attention_backward(q, k, v, out, lse, d_out, plan, *ctx.settings)
    return *gradients, [None] * len(plan), None, None, None


forest_attention.register_fake(_forward_shapes)
_forest_attention_backward.register_fake(_backward_shapes)
forest_attention.register_autograd(_differentiate, setup_context=_save)


class KernelAttention:
    """For a forest padded to a multiple of `ROW_BLOCK`."""

    def __init__(self, forest: Forest, device: torch.device) -> None:
        block = BLOCK.value
        ends, columns = forest.ends.reshape(-1, block), np.arange(0, len(forest.ids), block)
        rows = columns[:, None]
        seen, wholly = (columns <= rows) & (ends.max(1) > rows), (columns < rows) & (ends.min(1) >= rows + block)
        lists = np.stack([wholly, seen & ~wholly], 1)
        starts = np.append(0, lists.sum(2).cumsum())
        # The longest programs start first, so that none is left running alone at the end.
        query_order, key_order = (np.argsort(-seen.sum(axis), kind="stable") for axis in (1, 0))
        arrays = (forest.ends, forest.positions, starts, lists.nonzero()[2], query_order, key_order)
        self.plan = [varies(upload(array.astype(np.int32), device)) for array in arrays]

    def __call__(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int = 0, softcap: float = 0.0
    ) -> Tensor:
        return forest_attention(q.contiguous(), k.contiguous(), v.contiguous(), self.plan, scale, window, softcap)[0]
