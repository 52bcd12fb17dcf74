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
from relax_core.modeling.forest import ROW_BLOCK, Forest
from relax_core.samples import upload

# The plan lists, for each block of query rows, the blocks of key columns that it can see. Tiles divide these.
COLUMN_BLOCK = 64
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
def _visible(queries, keys, ENDS, POSITIONS, WINDOW: tl.constexpr):
    visible = (keys <= queries) & (queries < tl.load(ENDS + keys))
    if WINDOW > 0:
        visible &= tl.load(POSITIONS + queries) - tl.load(POSITIONS + keys) < WINDOW
    return visible


@triton.jit
def _forward(
    Q, K, V, ENDS, POSITIONS, STARTS, COLUMNS, OUT, LSE, length, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
    ROW_BLOCK: tl.constexpr, COLUMN_BLOCK: tl.constexpr,
):  # fmt: skip
    PARTS: tl.constexpr = COLUMN_BLOCK // COLS
    first, head = tl.program_id(0) * ROWS, tl.program_id(1)
    kv_head, rows = head // (HEADS // KV_HEADS), first + tl.arange(0, ROWS)
    q = _load(Q, rows, head, HEADS, SIZE, PADDED)
    peak, total = tl.full([ROWS], HIDDEN, tl.float32), tl.zeros([ROWS], tl.float32)
    weighted = tl.zeros([ROWS, PADDED], tl.float32)
    plan = STARTS + first // ROW_BLOCK
    for part in range(tl.load(plan) * PARTS, tl.load(plan + 1) * PARTS):
        keys = tl.load(COLUMNS + part // PARTS) * COLUMN_BLOCK + part % PARTS * COLS + tl.arange(0, COLS)
        k = _load(K, keys, kv_head, KV_HEADS, SIZE, PADDED)
        scores, _ = scaled_scores(product(q, tl.trans(k)), scale, SOFTCAP)
        scores = tl.where(_visible(rows[:, None], keys[None, :], ENDS, POSITIONS, WINDOW), scores, HIDDEN)
        v = _load(V, keys, kv_head, KV_HEADS, SIZE, PADDED)
        peak, total, weighted = softmax_step(scores, v, peak, total, weighted)
    _store(OUT, weighted / total[:, None], rows, head, HEADS, SIZE, PADDED)
    tl.store(LSE + head * length + rows, peak + tl.log2(total))


@triton.jit
def _backward_queries(
    Q, K, V, ENDS, POSITIONS, STARTS, COLUMNS, OUT, LSE, D_OUT, DELTA, D_Q, length, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
    ROW_BLOCK: tl.constexpr, COLUMN_BLOCK: tl.constexpr,
):  # fmt: skip
    PARTS: tl.constexpr = COLUMN_BLOCK // COLS
    first, head = tl.program_id(0) * ROWS, tl.program_id(1)
    kv_head, rows = head // (HEADS // KV_HEADS), first + tl.arange(0, ROWS)
    q, d_out = _load(Q, rows, head, HEADS, SIZE, PADDED), _load(D_OUT, rows, head, HEADS, SIZE, PADDED)
    delta = tl.sum(_load(OUT, rows, head, HEADS, SIZE, PADDED).to(tl.float32) * d_out.to(tl.float32), 1)
    tl.store(DELTA + head * length + rows, delta)
    lse = tl.load(LSE + head * length + rows)
    d_q = tl.zeros([ROWS, PADDED], tl.float32)
    plan = STARTS + first // ROW_BLOCK
    for part in range(tl.load(plan) * PARTS, tl.load(plan + 1) * PARTS):
        keys = tl.load(COLUMNS + part // PARTS) * COLUMN_BLOCK + part % PARTS * COLS + tl.arange(0, COLS)
        k, v = _load(K, keys, kv_head, KV_HEADS, SIZE, PADDED), _load(V, keys, kv_head, KV_HEADS, SIZE, PADDED)
        scores, slope = scaled_scores(product(q, tl.trans(k)), scale, SOFTCAP)
        scores = tl.where(_visible(rows[:, None], keys[None, :], ENDS, POSITIONS, WINDOW), scores, HIDDEN)
        d_products = tl.exp2(scores - lse[:, None]) * (product(d_out, tl.trans(v)) - delta[:, None]) * slope
        d_q += product(d_products.to(k.dtype), k)
    _store(D_Q, d_q, rows, head, HEADS, SIZE, PADDED)


@triton.jit
def _backward_keys(
    Q, K, V, ENDS, POSITIONS, LSE, D_OUT, DELTA, D_K, D_V, length, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    GROUP: tl.constexpr = HEADS // KV_HEADS
    first, kv_head = tl.program_id(0) * ROWS, tl.program_id(1)
    keys = first + tl.arange(0, ROWS)
    k, v = _load(K, keys, kv_head, KV_HEADS, SIZE, PADDED), _load(V, keys, kv_head, KV_HEADS, SIZE, PADDED)
    d_k, d_v = tl.zeros([ROWS, PADDED], tl.float32), tl.zeros([ROWS, PADDED], tl.float32)
    # The queries that see a key are its descendants, which lie right behind it.
    for part in range(tl.cdiv(tl.max(tl.load(ENDS + keys)) - first, COLS) * GROUP):
        head, queries = kv_head * GROUP + part % GROUP, first + part // GROUP * COLS + tl.arange(0, COLS)
        q, d_out = _load(Q, queries, head, HEADS, SIZE, PADDED), _load(D_OUT, queries, head, HEADS, SIZE, PADDED)
        scores, slope = scaled_scores(product(k, tl.trans(q)), scale, SOFTCAP)
        scores = tl.where(_visible(queries[None, :], keys[:, None], ENDS, POSITIONS, WINDOW), scores, HIDDEN)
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
        rows, columns, warps, stages = (64, 64, 4, 2) if backward else (128, 64, 8, 3)
    else:
        rows, columns, warps, stages = (32, 32, 4, 1) if head_bytes <= 512 else (16, 16, 4, 1)
    return {"ROWS": rows, "COLS": columns, "num_warps": warps, "num_stages": stages}


@torch.library.custom_op("relax::forest_attention", mutates_args=())
def forest_attention(
    q: Tensor, k: Tensor, v: Tensor, plan: list[Tensor], scale: float, window: int, softcap: float
) -> tuple[Tensor, Tensor]:
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    length, heads, _ = q.shape
    if q.numel() >= 2**31:
        raise ValueError(f"{length} tokens are more than the attention kernel can index.")
    out, lse = _forward_shapes(q)
    tiling = _tiling(q, backward=False)
    _forward[(length // tiling["ROWS"], heads)](
        q, k, v, *plan, out, lse, length, scale,
        **head_constants(q, k, window, softcap), **tiling, ROW_BLOCK=ROW_BLOCK, COLUMN_BLOCK=COLUMN_BLOCK,
    )  # fmt: skip
    return out, lse


@torch.library.custom_op("relax::forest_attention_backward", mutates_args=())
def _forest_attention_backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, d_out: Tensor,
    plan: list[Tensor], scale: float, window: int, softcap: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    q, k, v, d_out = q.contiguous(), k.contiguous(), v.contiguous(), d_out.contiguous()
    (d_q, d_k, d_v), delta = _backward_shapes(q, k, v), torch.empty_like(lse)
    constants = head_constants(q, k, window, softcap) | _tiling(q, backward=True)
    length, tiles = len(q), len(q) // constants["ROWS"]
    _backward_queries[(tiles, q.shape[1])](
        q, k, v, *plan, out, lse, d_out, delta, d_q, length, scale,
        **constants, ROW_BLOCK=ROW_BLOCK, COLUMN_BLOCK=COLUMN_BLOCK,
    )  # fmt: skip
    _backward_keys[(tiles, k.shape[1])](q, k, v, *plan[:2], lse, d_out, delta, d_k, d_v, length, scale, **constants)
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
        row_starts = np.arange(0, len(forest.ids), ROW_BLOCK)[:, None]
        column_starts = np.arange(0, len(forest.ids), COLUMN_BLOCK)
        seen = (column_starts < row_starts + ROW_BLOCK) & (forest.ends.reshape(-1, COLUMN_BLOCK).max(1) > row_starts)
        starts = np.concatenate([[0], seen.sum(1).cumsum()])
        arrays = (forest.ends, forest.positions, starts, seen.nonzero()[1])
        self.plan = [varies(upload(array.astype(np.int32), device)) for array in arrays]

    def __call__(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int = 0, softcap: float = 0.0
    ) -> Tensor:
        return forest_attention(q.contiguous(), k.contiguous(), v.contiguous(), self.plan, scale, window, softcap)[0]
