"""How large the batch state and the KV pools are."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from draftline.config import Settings
from draftline.devices import draft_device, dtype_name, dtype_on, target_device
from draftline.drafters.choice import DrafterChoice, follows_confidence
from draftline.engine.kv_cache.sliding import most_sliding_blocks
from draftline.errors import SetupError
from draftline.kernels.records import PAGE
from draftline.models.decoder import context_limit, served_context
from draftline.models.families import recurrent_shape, sliding_shape
from draftline.models.language import LanguageCheckpoint
from draftline.rounds.batch_config import BatchConfig
from draftline.rounds.stages import CacheCost

_MOST_ROUNDS_PER_LAUNCH = 4
_TREE_DRAFTS = 31
_CPU_CACHE_GIB = 2
_SNAPSHOTS_PER_SLOT = 8
_WINDOWS_PER_SEQUENCE = 4
_GPU_HEADROOM = 0.08, 3 * 2**30
"""A share of the free memory, and bytes, left for activations, graphs and the vision models."""
_MOST_TOKEN_CELLS = 2**30
"""Of all slots' contexts together. Kernels address the batch state in 32 bits."""


def uses_graphs(settings: Settings, target: LanguageCheckpoint, drafter: DrafterChoice) -> bool:
    are_native = all(model.is_native for model in (target, drafter.model) if model)
    return settings.engine.cuda_graphs and target_device(settings).type == "cuda" and are_native


def most_rounds_per_launch(settings: Settings, target: LanguageCheckpoint, drafter: DrafterChoice) -> int:
    """Rounds can be queued ahead only as graphs on one device: other work may wait for the device."""
    is_one_device = drafter.kind == "none" or draft_device(settings) == target_device(settings)
    return _MOST_ROUNDS_PER_LAUNCH if is_one_device and uses_graphs(settings, target, drafter) else 1


def batch_config(settings: Settings, target: LanguageCheckpoint, drafter: DrafterChoice) -> BatchConfig:
    engine, device, limit = settings.engine, target_device(settings), context_limit(target.config)
    if (engine.max_context or 0) > limit:
        raise SetupError(f"engine.max_context is {engine.max_context}, but {settings.model} attends to at most {limit}")
    is_shaped = follows_confidence(settings, target, drafter)
    vision = target.checkpoint.config.get("vision_config") or {}
    return BatchConfig(
        max_batch_size=engine.max_batch_size,
        max_batch_tokens=engine.max_batch_tokens,
        max_context=served_context(target.config, engine.max_context),
        max_drafts=max(settings.speculation.max_draft_tokens, drafter.tree.size if drafter.tree else 0),
        hidden_size=target.hidden_size,
        vocab_size=target.vocab_size,
        feature_layers=drafter.feature_layers,
        added_layers=len(vision.get("deepstack_visual_indexes", ())),
        max_edit_rows=settings.embeddings.max_edit_rows,
        tree_choices=drafter.tree.choices if drafter.tree else (),
        dtype=dtype_name(dtype_on(device, settings)),
        cuda_graphs=uses_graphs(settings, target, drafter),
        rounds_per_launch=most_rounds_per_launch(settings, target, drafter),
        snapshots=_snapshots(settings, target),
        window=sliding.window if (sliding := sliding_shape(target.config)) else 0,
        embedding_scale=target.embedding_scale(dtype_on(device, settings)),
        span_token=target.span_token,
        suffix_drafts=_suffix_drafts(settings, target, drafter),
        tree_drafts=_tree_drafts(settings, target, drafter) * is_shaped,
        shares_drafts=settings.speculation.share_drafts and is_shaped,
    )


def _tree_drafts(settings: Settings, target: LanguageCheckpoint, drafter: DrafterChoice) -> int:
    """Without graphs a tree's launches cost more than it gains, and so do its rows on a CPU."""
    asked = settings.speculation.tree_draft_tokens
    return _TREE_DRAFTS * uses_graphs(settings, target, drafter) if asked is None else asked


def _suffix_drafts(settings: Settings, target: LanguageCheckpoint, drafter: DrafterChoice) -> int:
    speculation = settings.speculation
    # Relaxed, drafts would shape the answer.
    if drafter.kind == "none" or drafter.tree or drafter.window or speculation.relaxed:
        return 0
    # A hybrid's longer rings would cost every slot and snapshot.
    if speculation.num_draft_tokens is not None or recurrent_shape(target.config):
        return min(speculation.suffix_draft_tokens, speculation.max_draft_tokens)
    return speculation.suffix_draft_tokens


def _snapshots(settings: Settings, target: LanguageCheckpoint) -> int:
    engine, shape = settings.engine, recurrent_shape(target.config)
    if not (shape and engine.prefix_cache):
        return 0
    each = shape.nbytes(0, 1, settings.speculation.max_draft_tokens, dtype_on(target_device(settings), settings))
    if engine.snapshot_gib * 2**30 < each:
        raise SetupError(f"engine.snapshot_gib is too small: one snapshot of this model takes {each / 2**30:.2g} GiB")
    return min(int(engine.snapshot_gib * 2**30 // each), _SNAPSHOTS_PER_SLOT * engine.max_batch_size)


def beside_states(cost: CacheCost, target: LanguageCheckpoint, config: BatchConfig) -> CacheCost:
    """The target's cost, with the room that a hybrid's recurrent states leave."""
    if not (shape := recurrent_shape(target.config)):
        return cost
    taken = shape.nbytes(config.max_batch_size, config.snapshots, config.max_drafts, getattr(torch, config.dtype))
    if cost.device != "cpu" and cost.free_bytes - taken < _GPU_HEADROOM[1]:
        raise SetupError(
            f"the recurrent states take {taken / 2**30:.1f} GiB, and {cost.device} has {cost.free_bytes / 2**30:.1f} "
            "free; lower engine.max_batch_size or engine.snapshot_gib"
        )
    return cost._replace(free_bytes=cost.free_bytes - taken)


class Pools(NamedTuple):
    """In blocks."""

    full: int
    sliding: int = 0


def within_pools(config: BatchConfig, pools: Pools) -> BatchConfig:
    """With the context cut to what the pools hold, so that any request that is accepted can finish."""
    room = min(pools.full * PAGE, _MOST_TOKEN_CELLS // (config.max_batch_size + 1))
    if config.window and pools.sliding < _sliding_blocks(config, config.max_batch_tokens):
        room = min(room, pools.sliding * PAGE)
    return replace(config, max_context=min(config.max_context, room - config.overrun))


def pool_blocks(settings: Settings, config: BatchConfig, costs: Sequence[CacheCost]) -> Pools:
    """The most blocks that fit on every device, and no more than full batches can use."""
    full, sliding = config.max_batch_size * config.capacity // PAGE, 0
    for device in {cost.device for cost in costs if cost.block_bytes or cost.sliding_block_bytes}:
        here = [cost for cost in costs if cost.device == device and (cost.block_bytes or cost.sliding_block_bytes)]
        room, block_bytes = _room(settings, here), sum(cost.block_bytes for cost in here)
        if sliding_bytes := sum(cost.sliding_block_bytes for cost in here):
            sliding = _sliding_pool(settings, config, room, block_bytes, sliding_bytes)
            room -= sliding * sliding_bytes
        full = min(full, room // block_bytes) if block_bytes else full
        if min(full, sliding if sliding_bytes else full) * PAGE < config.overrun + PAGE:
            raise SetupError(
                f"too little memory on {device} for a KV cache after the weights; free the device, "
                "raise engine.kv_cache_gib, or choose a smaller model or dtype"
            )
    return Pools(full, sliding)


def _room(settings: Settings, costs: list[CacheCost]) -> int:
    cap = settings.engine.kv_cache_gib
    if costs[0].device == "cpu":
        return int((cap or _CPU_CACHE_GIB) * 2**30)
    free = min(cost.free_bytes for cost in costs)
    return int(min((cap or float("inf")) * 2**30, free * (1 - _GPU_HEADROOM[0]) - _GPU_HEADROOM[1]))


def _sliding_blocks(config: BatchConfig, chunk: int = 0) -> int:
    """The most that a sequence holds."""
    return min(most_sliding_blocks(config.window, chunk + config.overrun), config.capacity // PAGE)


def _sliding_pool(settings: Settings, config: BatchConfig, room: int, block_bytes: int, sliding_bytes: int) -> int:
    """Both pools run out together under sequences of a few windows, unless one sequence needs more of either."""
    whole, each = config.capacity // PAGE, _sliding_blocks(config)
    blocks = room * each // (min(whole, _WINDOWS_PER_SEQUENCE * each) * block_bytes + each * sliding_bytes)
    if settings.engine.max_context:
        blocks = min(blocks, (room - whole * block_bytes) // sliding_bytes)
    least = min(_sliding_blocks(config, config.max_batch_tokens), room // (block_bytes + sliding_bytes))
    return min(max(blocks, least), config.max_batch_size * whole)
