"""What multi-head latent attention does before and after `attend`."""

import torch
import triton
import triton.language as tl

from draftline.kernels import records
from draftline.kernels.gpu.launch import launch_options, prefetch, start_next_and_wait
from draftline.kernels.gpu.products.product import product, turned
from draftline.kernels.gpu.products.projections import linear_of_stream
from draftline.kernels.gpu.products.stacked_tiles import choose_stacked_tile
from draftline.kernels.gpu.rows import store_normed
from draftline.kernels.records import LatentInputs, LayerCache, Layout, Stream

PAGE = tl.constexpr(records.PAGE)


def cache_latents(stream: Stream, inputs: LatentInputs, layout: Layout, cache: LayerCache) -> torch.Tensor:
    projected, latent_size, turning = (
        linear_of_stream(stream, inputs.projection),
        cache.values.shape[2],
        layout.rope_table.shape[1],
    )
    queries = stream.values.new_empty(len(projected), projected.shape[1] - latent_size - turning)
    sizes = queries.shape[1], latent_size, turning
    _cache_latents[(len(projected), 2)](
        projected, inputs.query_norm and inputs.query_norm.gain, *inputs.latent_norm, *layout.rows[:3],
        layout.rope_table, layout.block_table, layout.block_table.shape[1], queries, cache.keys,
        *sizes, *map(triton.next_power_of_2, sizes), **launch_options(projected.device),
    )  # fmt: skip
    return queries


def project_heads(rows: torch.Tensor, weights: torch.Tensor, layout: Layout | None = None) -> torch.Tensor:
    count, (heads, width, depth) = len(rows), weights.shape
    out, tile = rows.new_empty(count, heads, width), choose_stacked_tile(count, weights[0])
    _project_heads[(triton.cdiv(count, tile.rows), triton.cdiv(width, tile.columns), heads)](
        rows, weights, count, layout and layout.rows.rope_rows, layout and layout.rope_table, out,
        heads, layout.rope_table.shape[1] if layout else 0, width, depth, *tile[:3],
        num_warps=tile.warps, num_stages=tile.stages, **launch_options(rows.device),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["blocks"], do_not_specialize_on_alignment=["slots", "positions", "rope_rows"])
def _cache_latents(
    projected: tl.tensor, query_gain: tl.tensor, latent_gain: tl.tensor, eps: tl.tensor, slots: tl.tensor,
    positions: tl.tensor, rope_rows: tl.tensor, rope_table: tl.tensor, block_table: tl.tensor, blocks: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, Q: tl.constexpr, LATENT: tl.constexpr, TURNING: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_LATENT: tl.constexpr, BLOCK_TURNING: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    row, features = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_TURNING)[None, :]
    own, position = projected + row * (Q + LATENT + TURNING), tl.load(positions + row)
    block = tl.load(block_table + tl.load(slots + row) * blocks + position // PAGE, position >= 0, 0)
    turns = tl.load(rope_table + tl.load(rope_rows + row) * TURNING + features, features < TURNING, 0.0)
    start_next_and_wait(OVERLAP)
    if tl.program_id(1) == 0:
        store_normed(own, query_gain, eps, queries + row * Q, Q, BLOCK_Q)
    elif position >= 0:
        entry = keys + (block.to(tl.int64) * PAGE + position % PAGE) * (LATENT + TURNING)
        store_normed(own + Q, latent_gain, eps, entry, LATENT, BLOCK_LATENT, IS_CACHED=True)
        key = tl.load(own + Q + LATENT + features, features < TURNING, 0.0)
        tl.store(entry + LATENT + features, turned(key, turns), features < TURNING)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["rope_rows"])
def _project_heads(
    x: tl.tensor, weights: tl.tensor, count: tl.tensor, rope_rows: tl.tensor, rope_table: tl.tensor, out: tl.tensor,
    HEADS: tl.constexpr, TURNING: tl.constexpr, N: tl.constexpr, K: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
    BK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    tokens, columns = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN)
    head = tl.program_id(2)
    rows, inside = tokens * HEADS + head, (tokens < count)[:, None] & (columns < N)[None, :]
    if OVERLAP and BM == 16:
        lines = tl.minimum(tl.arange(0, 8) * 64, K - 1)
        prefetch(weights + (head * N + tl.minimum(columns, N - 1))[:, None] * K + lines[None, :])
    start_next_and_wait(OVERLAP)
    total = product(x, weights + head * N * K, None, None, 0.0, count * HEADS, rows, columns, N, K, BK)
    if rope_table is not None and (tl.program_id(1) + 1) * BN > N - TURNING:
        places = columns[None, :] - (N - TURNING)
        first_turns = rope_table + tl.load(rope_rows + tokens, tokens < count, 0)[:, None] * TURNING
        total = tl.where(places >= 0, turned(total, tl.load(first_turns + places, inside & (places >= 0), 0.0)), total)
    tl.store(out + rows.to(tl.int64)[:, None] * N + columns[None, :], total, inside)
