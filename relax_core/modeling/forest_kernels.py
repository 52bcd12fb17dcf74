"""Flash attention over a packed forest, in Triton.

One compiled kernel serves every forest, and the backward pass uses no atomics, so it repeats exactly.
"""
# mypy: disable-error-code="no-untyped-def"

from typing import Any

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
BLOCK = 64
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
def _tile_start(BLOCKS, index, TILE: tl.constexpr, PARTS: tl.constexpr):
    """The first token of a tile, counting through a list of blocks."""
    return (tl.load(BLOCKS + index // PARTS) * PARTS + index % PARTS) * TILE


@triton.jit
def _forward(
    Q, K, V, ENDS, POSITIONS, STARTS, COLUMNS, ORDER, OUT, LSE, length, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, TILE: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    first, head = _tile_start(ORDER, tl.program_id(1), TILE, PARTS), tl.program_id(0)
    kv_head, rows = head // (HEADS // KV_HEADS), first + tl.arange(0, TILE)
    q = _load(Q, rows, head, HEADS, SIZE, PADDED)
    peak, total = tl.full([TILE], HIDDEN, tl.float32), tl.zeros([TILE], tl.float32)
    weighted = tl.zeros([TILE, PADDED], tl.float32)
    for PARTLY in tl.static_range(2):
        plan = STARTS + first // (TILE * PARTS) * 2 + PARTLY
        for part in range(tl.load(plan) * PARTS, tl.load(plan + 1) * PARTS):
            keys = _tile_start(COLUMNS, part, TILE, PARTS) + tl.arange(0, TILE)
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
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, TILE: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    first, head = _tile_start(ORDER, tl.program_id(1), TILE, PARTS), tl.program_id(0)
    kv_head, rows = head // (HEADS // KV_HEADS), first + tl.arange(0, TILE)
    q, d_out = _load(Q, rows, head, HEADS, SIZE, PADDED), _load(D_OUT, rows, head, HEADS, SIZE, PADDED)
    delta = tl.sum(_load(OUT, rows, head, HEADS, SIZE, PADDED).to(tl.float32) * d_out.to(tl.float32), 1)
    tl.store(DELTA + head * length + rows, delta)
    lse = tl.load(LSE + head * length + rows)
    d_q = tl.zeros([TILE, PADDED], tl.float32)
    for PARTLY in tl.static_range(2):
        plan = STARTS + first // (TILE * PARTS) * 2 + PARTLY
        for part in range(tl.load(plan) * PARTS, tl.load(plan + 1) * PARTS):
            keys = _tile_start(COLUMNS, part, TILE, PARTS) + tl.arange(0, TILE)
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
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, TILE: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    GROUP: tl.constexpr = HEADS // KV_HEADS
    first, kv_head = _tile_start(ORDER, tl.program_id(1), TILE, PARTS), tl.program_id(0)
    keys = first + tl.arange(0, TILE)
    k, v = _load(K, keys, kv_head, KV_HEADS, SIZE, PADDED), _load(V, keys, kv_head, KV_HEADS, SIZE, PADDED)
    d_k, d_v = tl.zeros([TILE, PADDED], tl.float32), tl.zeros([TILE, PADDED], tl.float32)
    # The queries that see a key are its descendants, which lie right behind it. After the keys' own tile come
    # `whole` tiles that see all of them, and then some that see a part.
    ends = tl.load(ENDS + keys) - first
    tiles, whole = tl.cdiv(tl.max(ends), TILE), tl.maximum(tl.min(ends) // TILE - 1, 0)
    for PARTLY in tl.static_range(2):
        for part in range((tiles - whole if PARTLY else whole) * GROUP):
            tile = part // GROUP + (tl.where(part < GROUP, 0, whole) if PARTLY else 1)
            head, queries = kv_head * GROUP + part % GROUP, first + tile * TILE + tl.arange(0, TILE)
            q = _load(Q, queries, head, HEADS, SIZE, PADDED)
            d_out = _load(D_OUT, queries, head, HEADS, SIZE, PADDED)
            scores, slope = scaled_scores(product(k, tl.trans(q)), scale, SOFTCAP)
            scores = _masked(scores, queries[None, :], keys[:, None], ENDS, POSITIONS, WINDOW, PARTLY)
            weights = tl.exp2(scores - tl.load(LSE + head * length + queries)[None, :])
            d_v += product(weights.to(q.dtype), d_out)
            delta = tl.load(DELTA + head * length + queries)
            d_k += product((weights * (product(v, tl.trans(d_out)) - delta[None, :]) * slope).to(q.dtype), q)
    _store(D_K, d_k, keys, kv_head, KV_HEADS, SIZE, PADDED)
    _store(D_V, d_v, keys, kv_head, KV_HEADS, SIZE, PADDED)


def head_constants(q: Tensor, k: Tensor, window: int, softcap: float) -> dict[str, Any]:
    size = q.shape[2]
    padded = max(16, triton.next_power_of_2(size))
    return {
        "HEADS": q.shape[1], "KV_HEADS": k.shape[1], "SIZE": size, "PADDED": padded,
        "WINDOW": window, "SOFTCAP": softcap,
    }  # fmt: skip


def _tiling(q: Tensor, *, backward: bool) -> dict[str, int]:
    """The largest tiles that fit a multiprocessor, by the bytes of one head."""
    head_bytes = q.shape[2] * q.element_size()
    if q.element_size() == 2 and head_bytes <= 256:
        tile, stages = 64, 2 if backward else 3
    else:
        tile, stages = 32 if head_bytes <= 512 else 16, 1
    return {"TILE": tile, "PARTS": BLOCK // tile, "num_warps": 4, "num_stages": stages}


@torch.library.custom_op("relax::forest_attention", mutates_args=())
def forest_attention(
    q: Tensor, k: Tensor, v: Tensor, plan: list[Tensor], scale: float, window: int, softcap: float
) -> tuple[Tensor, Tensor]:
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    length, heads, _ = q.shape
    if q.numel() >= 2**31:
        raise ValueError(f"{length} tokens are more than the attention kernel can index.")
    out, lse = _forward_shapes(q)
    constants = head_constants(q, k, window, softcap) | _tiling(q, backward=False)
    _forward[(heads, length // constants["TILE"])](q, k, v, *plan[:5], out, lse, length, scale, **constants)
    return out, lse


@torch.library.custom_op("relax::forest_attention_backward", mutates_args=())
def _forest_attention_backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, d_out: Tensor,
    plan: list[Tensor], scale: float, window: int, softcap: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    q, k, v, d_out = q.contiguous(), k.contiguous(), v.contiguous(), d_out.contiguous()
    (d_q, d_k, d_v), delta = _backward_shapes(q, k, v), torch.empty_like(lse)
    constants = head_constants(q, k, window, softcap) | _tiling(q, backward=True)
    length, tiles = len(q), len(q) // constants["TILE"]
    _backward_queries[(q.shape[1], tiles)](q, k, v, *plan[:5], out, lse, d_out, delta, d_q, length, scale, **constants)
    _backward_keys[(k.shape[1], tiles)](
        q, k, v, *plan[:2], plan[5], lse, d_out, delta, d_k, d_v, length, scale, **constants
    )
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
        ends, columns = forest.ends.reshape(-1, BLOCK), np.arange(0, len(forest.ids), BLOCK)
        rows = columns[:, None]
        seen, wholly = (columns <= rows) & (ends.max(1) > rows), (columns < rows) & (ends.min(1) >= rows + BLOCK)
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
