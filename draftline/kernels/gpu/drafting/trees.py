"""Grows trees of drafts, and follows the path that the target takes through them."""

import torch
import triton
import triton.language as tl

from draftline.kernels import records, trees
from draftline.kernels.gpu.launch import launch_options, wait_for_inputs
from draftline.kernels.records import History, Nodes
from draftline.kernels.trees import Candidates, Verdicts

BEAM = tl.constexpr(trees.BEAM)
LARGEST_LOGIT = tl.constexpr(trees.LARGEST_LOGIT)
PAGE = tl.constexpr(records.PAGE)

GROUPS, TILE = tl.constexpr(trees.GROUPS), tl.constexpr(32)
"""A tile is so many of the groups."""
_MEMBERS_PER_WARP = 32


@triton.jit
def _first_best(values: tl.tensor, places: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    best = tl.max(values)
    return best, tl.min(tl.where(values == best, places, 2**30))


@triton.jit
def _ranks(values: tl.tensor) -> tl.tensor:
    """From the largest down. Of equals the earlier comes first."""
    places = tl.arange(0, values.shape[0])
    is_equal = values[None, :] == values[:, None]
    is_before = tl.where(is_equal, places[None, :] < places[:, None], values[None, :] > values[:, None])
    return tl.sum(is_before.to(tl.int32), 1)


@triton.jit
def _rank_tiles(
    logits: tl.tensor, bests: tl.tensor, best_columns: tl.tensor, masses: tl.tensor, V: tl.constexpr,
    GROUP: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Writes each tile's best logits, and its share of the softmax's sum, counted from the first of them."""
    row, groups = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    tile, columns = row * tl.num_programs(1) + tl.program_id(1), tl.arange(0, GROUP)[:, None] * GROUPS + groups[None, :]
    wait_for_inputs(OVERLAP)
    values = tl.load(logits + row.to(tl.int64) * V + columns, columns < V, 0.0)
    values = tl.where(values > -LARGEST_LOGIT, tl.minimum(values, LARGEST_LOGIT), -LARGEST_LOGIT)
    values = tl.where(columns < V, values, float("-inf"))
    best = tl.max(values, 0)
    column = tl.min(tl.where(values == best[None, :], columns, 2**30), 0)
    tl.store(masses + tile, tl.sum(tl.exp(values - tl.maximum(tl.max(best), -LARGEST_LOGIT))))
    ranks = _ranks(best)
    tl.store(bests + tile * BEAM + ranks, best, ranks < BEAM)
    tl.store(best_columns + tile * BEAM + ranks, column, ranks < BEAM)


@triton.jit(do_not_specialize=["level"], do_not_specialize_on_alignment=["batch"])
def _grow_trees(
    ids: tl.tensor, scores: tl.tensor, ancestors: tl.tensor, batch: tl.tensor, bests: tl.tensor,
    best_columns: tl.tensor, masses: tl.tensor, token_ids: tl.tensor, hidden: tl.tensor, level: tl.tensor,
    new_ids: tl.tensor, new_hidden: tl.tensor, ROWS: tl.constexpr, TILES: tl.constexpr, NODES: tl.constexpr,
    STEPS: tl.constexpr, WIDTH: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A program makes one node, and repeats the search for those before it."""
    entry, rank, rows = tl.program_id(0), tl.program_id(1), tl.arange(0, ROWS)[:, None]
    tiles = (entry * ROWS + rows) * TILES + tl.arange(0, TILES)[None, :]
    places = rows * TILES * BEAM + tl.arange(0, TILES * BEAM)[None, :]
    first, first_place = 1 + level * BEAM, entry * ROWS * TILES * BEAM
    wait_for_inputs(OVERLAP)
    root = tl.load(batch + entry) * NODES
    tile_peaks, values = tl.load(bests + tiles * BEAM), tl.load(bests + first_place + places)
    peaks = tl.max(tile_peaks, 1, keep_dims=True)
    mass = tl.sum(tl.load(masses + tiles) * tl.exp(tile_peaks - peaks), 1, keep_dims=True)
    paths = tl.load(scores + root + first - ROWS + rows) + tl.minimum(values - peaks - tl.log(mass), 0.0)
    score, place = _first_best(tl.where(rows == 0, paths, float("-inf")), places)
    for _ in range(rank):
        paths = tl.where(places == place, float("-inf"), paths)
        score, place = _first_best(paths, places)

    token, parent, node = tl.load(best_columns + first_place + place), place // (TILES * BEAM), first + rank
    if token_ids is not None:
        token = tl.load(token_ids + token)
    steps = tl.arange(0, 32)
    path = tl.load(ancestors + (root + first - ROWS + parent) * STEPS + steps, steps <= level, 0)
    for start in tl.static_range(0, WIDTH, 2048):
        columns = start + tl.arange(0, 2048)
        state = tl.load(hidden + (entry * ROWS + parent) * WIDTH + columns, columns < WIDTH)
        tl.store(new_hidden + (entry * BEAM + rank) * WIDTH + columns, state, columns < WIDTH)
    tl.store(ancestors + (root + node) * STEPS + steps, tl.where(steps <= level, path, node), steps < STEPS)
    tl.store(ids + root + node, token)
    tl.store(scores + root + node, score)
    tl.store(new_ids + entry * BEAM + rank, token)


def grow_trees(
    candidates: Candidates,
    batch: torch.Tensor,
    logits: torch.Tensor,
    token_ids: torch.Tensor | None,
    hidden: torch.Tensor,
    level: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    (rows, vocab), count, options = logits.shape, len(batch), launch_options(logits.device)
    group, tiles = triton.next_power_of_2(triton.cdiv(vocab, GROUPS.value)), GROUPS.value // TILE.value
    ranked = logits.new_empty(rows, tiles, BEAM), batch.new_empty(rows, tiles, BEAM), logits.new_empty(rows, tiles)
    _rank_tiles[(rows, tiles)](
        logits, *ranked, vocab, group, num_warps=min(triton.cdiv(group, _MEMBERS_PER_WARP), 16), **options
    )
    new = batch.new_empty(count * BEAM.value), hidden.new_empty(count * BEAM.value, hidden.shape[1])
    _grow_trees[(count, BEAM.value)](
        *candidates, batch, *ranked, token_ids, hidden, level, *new, rows // count, tiles,
        *candidates.ancestors.shape[1:], hidden.shape[1], num_warps=1, **options,
    )  # fmt: skip
    return new


@triton.jit(do_not_specialize=["capacity"], do_not_specialize_on_alignment=["batch"])
def _prune_trees(
    ids: tl.tensor, scores: tl.tensor, ancestors: tl.tensor, tokens: tl.tensor, capacity: tl.tensor,
    lengths: tl.tensor, batch: tl.tensor, kept_depths: tl.tensor, kept_ancestors: tl.tensor, KEPT: tl.constexpr,
    NODES: tl.constexpr, STEPS: tl.constexpr, GROWN: tl.constexpr, BLOCK: tl.constexpr, BLOCK_STEPS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    nodes, steps = tl.arange(0, BLOCK), tl.arange(0, BLOCK_STEPS)[None, :]
    live = nodes < GROWN
    wait_for_inputs(OVERLAP)
    slot = tl.load(batch + tl.program_id(0))
    length, own = tl.load(lengths + slot), slot * NODES + nodes
    worth, token = tl.load(scores + own, live, float("-inf")), tl.load(ids + own, live)
    paths = tl.load(ancestors + own[:, None] * STEPS + steps, live[:, None] & (steps < STEPS), 0)
    worth = tl.where(live & ((nodes == 0) | (nodes % BEAM == 1)), float("inf"), worth)
    ranks = _ranks(worth)
    is_kept, lines = (ranks < KEPT) & (length >= 0), slot * KEPT + ranks
    tl.store(tokens + slot * capacity + length + ranks - 1, token, is_kept & (ranks > 0))
    tl.store(kept_depths + lines, (nodes + BEAM - 1) // BEAM, is_kept)
    paths = tl.gather(ranks, paths.reshape(BLOCK * BLOCK_STEPS), 0).reshape(BLOCK, BLOCK_STEPS)
    tl.store(kept_ancestors + lines[:, None] * STEPS + steps, paths, is_kept[:, None] & (steps < STEPS))


def prune_trees(candidates: Candidates, history: History, batch: torch.Tensor, nodes: Nodes, depth: int) -> None:
    (_, room, steps), grown = candidates.ancestors.shape, 1 + depth * BEAM.value
    _prune_trees[(len(batch),)](
        *candidates, history.tokens, history.tokens.shape[1], history.lengths, batch, *nodes, room, steps, grown,
        *map(triton.next_power_of_2, (grown, steps)), **launch_options(batch.device),
    )  # fmt: skip


@triton.jit
def _store_moves(moves: tl.tensor, sources: tl.tensor, destinations: tl.tensor, STEPS: tl.constexpr) -> None:
    steps = tl.arange(0, sources.shape[0])
    tl.store(moves + steps, sources, steps < STEPS)
    tl.store(moves + STEPS + steps, destinations, steps < STEPS)


@triton.jit
def _cells(blocks: tl.tensor, positions: tl.tensor) -> tl.tensor:
    return tl.where(positions >= 0, tl.load(blocks + positions // PAGE, positions >= 0, 0) * PAGE + positions % PAGE, 0)


@triton.jit(
    do_not_specialize=["width", "table_width", "path_stride", "chain_stride", "move_stride"],
    do_not_specialize_on_alignment=["batch", "accepted", "counts", "on_chain"],
)
def _follow_trees(
    drafts: tl.tensor, chosen: tl.tensor, width: tl.tensor, depths: tl.tensor, ancestors: tl.tensor,
    PER_SLOT: tl.constexpr, batch: tl.tensor, lengths: tl.tensor, logit_tokens: tl.tensor, block_table: tl.tensor,
    sliding_table: tl.tensor, table_width: tl.tensor, accepted: tl.tensor, counts: tl.tensor, paths: tl.tensor,
    on_chain: tl.tensor, moves: tl.tensor, path_stride: tl.tensor, chain_stride: tl.tensor, move_stride: tl.tensor,
    STEPS: tl.constexpr, BLOCK: tl.constexpr, BLOCK_STEPS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    entry, nodes, steps = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, BLOCK_STEPS)
    chosen += entry * width
    wait_for_inputs(OVERLAP)
    slot = tl.load(batch + entry)
    root, lines = tl.load(lengths + slot) - 1, slot * PER_SLOT + nodes
    own_depths, cells = tl.load(depths + lines, nodes < width, 0), ancestors + lines[:, None] * STEPS + steps[None, :]
    is_step = steps[None, :] < own_depths[:, None]
    wanted = tl.load(chosen + tl.load(cells, is_step, 0), is_step, 0)
    drafted = tl.load(drafts + entry * (width - 1) + tl.load(cells + 1, is_step, 1) - 1, is_step, 0)
    depth, deepest = _first_best(tl.min((wanted == drafted).to(tl.int32), 1) * own_depths, nodes)
    path = tl.load(ancestors + (slot * PER_SLOT + deepest) * STEPS + steps, steps < STEPS, 0)
    tl.store(accepted + entry * width + steps, tl.load(chosen + path), steps < STEPS)
    tl.store(counts + entry, depth + 1)
    tl.store(paths + entry * path_stride + steps, path, steps < STEPS)
    tl.store(on_chain + entry * chain_stride, tl.sum((path == steps).to(tl.int32)) - 1)

    sources, destinations = tl.where(steps <= depth, path, 0), tl.where(steps <= depth, steps, 0)
    moves += entry * 2 * STEPS
    first = tl.load(logit_tokens + entry * width)
    _store_moves(moves, first + sources, first + destinations, STEPS)
    blocks = block_table + slot * table_width
    _store_moves(moves + move_stride, _cells(blocks, root + sources), _cells(blocks, root + destinations), STEPS)
    if sliding_table is not None:
        blocks, moves = sliding_table + slot * table_width, moves + 2 * move_stride
        _store_moves(moves, _cells(blocks, root + sources), _cells(blocks, root + destinations), STEPS)


def follow_trees(
    drafts: torch.Tensor,
    chosen: torch.Tensor,
    nodes: Nodes,
    batch: torch.Tensor,
    lengths: torch.Tensor,
    logit_tokens: torch.Tensor,
    block_table: torch.Tensor,
    sliding_table: torch.Tensor | None,
    verdicts: Verdicts,
) -> None:
    width, steps = chosen.shape[1], nodes.ancestors.shape[1]
    _follow_trees[(len(batch),)](
        drafts, chosen, width, *nodes, batch, lengths, logit_tokens, block_table, sliding_table, block_table.shape[1],
        *verdicts, *(part.stride(0) for part in verdicts[2:]), steps, max(triton.next_power_of_2(width), 32),
        triton.next_power_of_2(steps), num_warps=1, **launch_options(batch.device),
    )  # fmt: skip


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["moves"])
def _move_rows(
    planes: tl.tensor, rows: tl.tensor, moves: tl.tensor, STEPS: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK_STEPS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    steps, columns = tl.arange(0, BLOCK_STEPS)[:, None], tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)[None, :]
    own, first = moves + tl.program_id(0) * 2 * STEPS + steps, tl.program_id(1).to(tl.int64) * rows
    wait_for_inputs(OVERLAP)
    sources, destinations = tl.load(own, steps < STEPS, 0), tl.load(own + STEPS, steps < STEPS, 0)
    live = (sources != destinations) & (columns < WIDTH)
    values = tl.load(planes + (first + sources) * WIDTH + columns, live)
    tl.debug_barrier()  # One step's source may be another's destination.
    tl.store(planes + (first + destinations) * WIDTH + columns, values, live)


def move_rows(planes: torch.Tensor, moves: torch.Tensor) -> None:
    planes = planes.view(torch.uint8)
    (count, rows, width), steps = planes.shape, moves.shape[2]
    block_steps = triton.next_power_of_2(steps)
    block = min(triton.next_power_of_2(width), 8192 // block_steps)
    _move_rows[(len(moves), count, triton.cdiv(width, block))](
        planes, rows, moves, steps, width, block_steps, block, **launch_options(moves.device)
    )
