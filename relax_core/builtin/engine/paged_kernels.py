"""Triton kernels that write the KV cache and attend over it."""
# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from relax_core.modeling.compiling import varies
from relax_core.modeling.forest_kernels import (
    HIDDEN,
    KernelAttention,
    forest_attention,
    head_constants,
    product,
    scaled_scores,
    softmax_step,
)

# A small batch splits each sequence's keys, until there are about this many programs to fill the device.
PROGRAMS, MAX_SPLITS = 512, 16


@triton.jit
def _store_at(ADDRESS, LIKE):
    return tl.multiple_of(tl.load(ADDRESS).to(tl.pointer_type(LIKE.dtype.element_ty)), 16)


@triton.jit
def _write(K, V, ADDRESS, CELLS, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    token, lanes = tl.program_id(0), tl.arange(0, PADDED)
    cell = _store_at(ADDRESS, K) + tl.load(CELLS + token) * (2 * WIDTH) + lanes
    tl.store(cell, tl.load(K + token * WIDTH + lanes, mask=lanes < WIDTH), mask=lanes < WIDTH)
    tl.store(cell + WIDTH, tl.load(V + token * WIDTH + lanes, mask=lanes < WIDTH), mask=lanes < WIDTH)


@triton.jit
def _decode(
    Q, K, V, ADDRESS, TABLE, POSITIONS, OUT, LSE, table_width, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, SPLIT: tl.constexpr,
):  # fmt: skip
    GROUP: tl.constexpr = HEADS // KV_HEADS
    WIDTH: tl.constexpr = KV_HEADS * SIZE
    row, kv_head, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    members, lanes = tl.arange(0, ROWS), tl.arange(0, PADDED)
    heads = row * HEADS + kv_head * GROUP + members
    in_tile = (members[:, None] < GROUP) & (lanes[None, :] < SIZE)
    q = tl.load(Q + heads[:, None] * SIZE + lanes[None, :], mask=in_tile, other=0.0)
    position = tl.load(POSITIONS + row).to(tl.int32)
    store, table = _store_at(ADDRESS, K) + kv_head * SIZE, TABLE + row * table_width

    # The first split caches the new token and starts its softmax with it. No program reads it back.
    new = row * WIDTH + kv_head * SIZE + lanes
    new_k, new_v = tl.load(K + new, mask=lanes < SIZE, other=0.0), tl.load(V + new, mask=lanes < SIZE, other=0.0)
    if split == 0:
        new_cell = store + tl.load(table + position).to(tl.int64) * (2 * WIDTH) + lanes
        tl.store(new_cell, new_k, mask=lanes < SIZE)
        tl.store(new_cell + WIDTH, new_v, mask=lanes < SIZE)
    own_score, _slope = scaled_scores(tl.sum(q.to(tl.float32) * new_k.to(tl.float32)[None, :], 1), scale, SOFTCAP)
    peak = tl.where(split == 0, own_score, HIDDEN)
    total = tl.full([ROWS], 1.0, tl.float32)
    weighted = tl.zeros([ROWS, PADDED], tl.float32) + new_v.to(tl.float32)[None, :]

    oldest = tl.maximum(position + 1 - WINDOW, 0) if WINDOW > 0 else 0
    share = tl.cdiv(tl.cdiv(position - oldest, splits), COLS) * COLS
    end = tl.minimum(oldest + (split + 1) * share, position)
    for start in range(oldest + split * share, end, COLS):
        keys = start + tl.arange(0, COLS)
        cells = store + tl.load(table + keys, mask=keys < end, other=0).to(tl.int64)[:, None] * (2 * WIDTH)
        present = (keys[:, None] < end) & (lanes[None, :] < SIZE)
        k = tl.load(cells + lanes[None, :], mask=present, other=0.0)
        v = tl.load(cells + WIDTH + lanes[None, :], mask=present, other=0.0)
        scores, _ = scaled_scores(product(q, tl.trans(k)), scale, SOFTCAP)
        peak, total, weighted = softmax_step(tl.where(keys[None, :] < end, scores, HIDDEN), v, peak, total, weighted)

    slots = heads * splits + split
    result = (weighted / total[:, None]).to(OUT.dtype.element_ty)
    tl.store(OUT + slots[:, None] * SIZE + lanes[None, :], result, mask=in_tile)
    if SPLIT:
        tl.store(LSE + slots, peak + tl.log2(total), mask=members < GROUP)


@triton.jit
def _merge(PARTS, LSE, OUT, splits, SIZE: tl.constexpr, PADDED: tl.constexpr, MAX_SPLITS: tl.constexpr):
    head, parts, lanes = tl.program_id(0), tl.arange(0, MAX_SPLITS), tl.arange(0, PADDED)
    lse = tl.load(LSE + head * splits + parts, mask=parts < splits, other=HIDDEN)
    weights = tl.exp2(lse - tl.max(lse))
    present = (parts[:, None] < splits) & (lanes[None, :] < SIZE)
    values = tl.load(PARTS + (head * splits + parts[:, None]) * SIZE + lanes[None, :], mask=present, other=0.0)
    merged = tl.sum(values * weights[:, None], 0) / tl.sum(weights)
    tl.store(OUT + head * SIZE + lanes, merged.to(OUT.dtype.element_ty), mask=lanes < SIZE)


# Both operators write the cache through `address`. The compiler need not know: nothing else in a block reads it.
@torch.library.custom_op("relax::prefill_attention", mutates_args=())
def _prefill_attention(
    q: Tensor, k: Tensor, v: Tensor, address: Tensor, cells: Tensor, plan: list[Tensor],
    scale: float, window: int, softcap: float,
) -> Tensor:  # fmt: skip
    k, v, width = k.contiguous(), v.contiguous(), k[0].numel()
    _write[(len(k),)](k, v, address, cells, width, triton.next_power_of_2(width))
    return forest_attention(q, k, v, plan, scale, window, softcap)[0]


@torch.library.custom_op("relax::decode_attention", mutates_args=())
def _decode_attention(
    q: Tensor, k: Tensor, v: Tensor, address: Tensor, table: Tensor, positions: Tensor,
    scale: float, window: int, softcap: float,
) -> Tensor:  # fmt: skip
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    (rows, heads, size), kv_heads = q.shape, k.shape[1]
    constants = head_constants(q, k, window, softcap)
    splits = max(1, min(MAX_SPLITS, PROGRAMS // (rows * kv_heads)))
    out = q.new_empty(q.shape)
    parts = out if splits == 1 else q.new_empty((rows, heads, splits, size), dtype=torch.float32)
    lse = q.new_empty((rows, heads, splits), dtype=torch.float32)
    _decode[(rows, kv_heads, splits)](
        q, k, v, address, table, positions, parts, lse, table.stride(0), scale, **constants,
        ROWS=max(16, triton.next_power_of_2(heads // kv_heads)), COLS=64 if size * q.element_size() <= 256 else 16,
        SPLIT=splits > 1, num_warps=4, num_stages=3,
    )  # fmt: skip
    if splits > 1:
        _merge[(rows * heads,)](parts, lse, out, splits, size, constants["PADDED"], MAX_SPLITS)
    return out


for operator in (_prefill_attention, _decode_attention):
    operator.register_fake(lambda q, *_: q.new_empty(q.shape))


class PrefillAttention:
    def __init__(self, attention: KernelAttention, cells: Tensor) -> None:
        self.plan, self.cells = attention.plan, varies(cells)

    def __call__(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int = 0, softcap: float = 0.0
    ) -> Tensor:
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        return _prefill_attention(q, k, v, layer.relax_store_address, self.cells, self.plan, scale, window, softcap)


class DecodeAttention:
    """For one new token of each sequence. Row i of `table` holds the cells of sequence i, the new one included."""

    def __init__(self, table: Tensor, positions: Tensor) -> None:
        self.table, self.positions = table, positions

    def __call__(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int = 0, softcap: float = 0.0
    ) -> Tensor:
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        return _decode_attention(q, k, v, layer.relax_store_address, self.table, self.positions, scale, window, softcap)
