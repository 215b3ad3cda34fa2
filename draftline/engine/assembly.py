"""Puts a loop together from settings."""

import logging
from typing import NamedTuple

import torch

from draftline.config import Settings
from draftline.devices import draft_device, target_device, use_device
from draftline.drafters.choice import DrafterChoice, choose_drafter
from draftline.drafters.heads.head_files import HeadShape, watched_folder
from draftline.engine.adapter_store import AdapterStore, check_adapter_settings
from draftline.engine.head_watcher import HeadWatcher
from draftline.engine.input_processor import InputProcessor
from draftline.engine.kv_cache.blocks import BlockPool
from draftline.engine.kv_cache.manager import KVCacheManager
from draftline.engine.kv_cache.sizing import Pools, batch_config, beside_states, pool_blocks, within_pools
from draftline.engine.kv_cache.sliding import SlidingCacheManager
from draftline.engine.kv_cache.snapshots import Snapshots
from draftline.engine.loop import Loop
from draftline.engine.placement import Placement
from draftline.engine.runner.input_upload import InputUploader
from draftline.engine.runner.model_runner import ModelRunner
from draftline.engine.runner.scatter import Scatter
from draftline.engine.sampling.acceptance import Acceptor
from draftline.engine.sampling.guide_masks import GuideMasks
from draftline.engine.sampling.guides import GuideCompiler
from draftline.engine.sampling.relaxed import RelaxedAcceptance
from draftline.engine.sampling.sampler import Sampler
from draftline.engine.sampling.windows import Windows
from draftline.engine.scheduling.edit_pool import EditPool
from draftline.engine.scheduling.pacing import Pacer
from draftline.engine.scheduling.prefill_budget import attention_break_even
from draftline.engine.scheduling.round_planner import RoundPlanner
from draftline.engine.scheduling.scheduler import Scheduler
from draftline.kernels.records import PAGE
from draftline.models.checkpoint import locate_adapter
from draftline.models.language import LanguageCheckpoint
from draftline.prompts.text.tokenizer import ChatTokenizer
from draftline.rounds.batch_config import BatchConfig
from draftline.rounds.batch_state import BatchState
from draftline.rounds.exactness import Exactness
from draftline.rounds.stages import Drafter, Target

log = logging.getLogger(__name__)


class Parts(NamedTuple):
    loop: Loop
    input_processor: InputProcessor
    state: BatchState
    target: Target
    drafter: Drafter | None
    choice: DrafterChoice
    max_context: int
    exactness: Exactness
    head_watcher: HeadWatcher | None


def assemble(settings: Settings, placement: Placement, tokenizer: ChatTokenizer) -> Parts:
    device = target_device(settings)
    use_device(device)
    language = LanguageCheckpoint.as_target(settings)
    choice = choose_drafter(settings, language)
    folder = watched_folder(settings)
    head_shape = HeadShape(choice.head.checkpoint) if choice.head and folder else None
    wanted = batch_config(settings, language, choice)
    check_adapter_settings(settings, language, locate_adapter(settings.model))
    target, drafter = placement.load(language, choice, tokenizer.size)
    adapters = AdapterStore(settings, language, target.adaptable_modules())
    wanted = adapters.with_room(wanted)
    stages = [stage for stage in (target, drafter) if stage]
    # The tables of tokens, blocks and RoPE grow with the context, which for some models is far beyond any pool.
    config = within_pools(wanted, pool_blocks(settings, wanted, [stage.cache_cost() for stage in stages]))
    state = placement.make_state(config, device)
    scatter, relaxed = Scatter(state), settings.speculation.relaxed
    guides = GuideCompiler(tokenizer, config.vocab_size)
    masks = GuideMasks(state, guides.vocab_size)
    sampler = Sampler(state, scatter, masks)
    acceptor = Acceptor(
        state,
        sampler,
        RelaxedAcceptance(state, relaxed) if relaxed else None,
        Windows(state, choice.window) if choice.window else None,
    )
    costs = [beside_states(target.cache_cost(), language, config), *(stage.cache_cost() for stage in stages[1:])]
    pools = pool_blocks(settings, wanted, costs)
    target.attach(state, pools.full + 1, pools.sliding and pools.sliding + 1)
    if drafter:
        drafter.attach(state, pools.full + 1)

    cache = _cache_manager(config, pools, bool(drafter))
    edits, break_even = EditPool(config.max_edit_rows), attention_break_even(config.hidden_size)
    is_one_graph = placement.is_colocated and (drafter is None or draft_device(settings) == device)
    loop = Loop(
        Scheduler(cache, edits, config.max_batch_size, config.max_batch_tokens, break_even, config.max_adapters),
        RoundPlanner(config, choice, settings.speculation.num_draft_tokens, on_cpu=device.type == "cpu"),
        ModelRunner(
            state, InputUploader(state, scatter, edits), target, sampler, acceptor, drafter, placement, is_one_graph
        ),
        masks,
        config,
        Pacer(placement.launch_seconds, config.rounds_per_launch),
    )
    max_context = within_pools(config, pools).max_context
    log.info("KV pool: %d tokens%s", pools.full * PAGE, ", in FP8" if language.has_fp8_cache else "")
    if pools.sliding:
        log.info("KV pool of the sliding layers: %d tokens, for windows of %d", pools.sliding * PAGE, config.window)
    if max_context < wanted.max_context:
        log.warning("the KV pool cuts the context from %d to %d tokens", wanted.max_context, max_context)
    input_processor = InputProcessor(settings, config, choice, tokenizer, guides, adapters, max_context)
    if device.type == "cuda":
        guides.warm_up()
        log.info("compiling kernels and capturing CUDA graphs; the first start takes longest")
        loop.warm_up(draft_device(settings).type == "cuda", settings.engine.capture_all_graphs, adapters.kinds_of_round)
        torch.cuda.current_stream(device).synchronize()
        log.info("CUDA ops library loaded; %d CUDA graphs captured in this process", len(state.graphs.captured))
    exactness = target.check_exactness()
    log.log(logging.WARNING if exactness.holds is False else logging.INFO, "%s", exactness.finding)
    watcher, seconds = None, settings.speculation.head_poll_seconds
    if folder and head_shape and placement.head:
        watcher = HeadWatcher(folder, seconds, head_shape, placement.head, input_processor.note_new_head)
    return Parts(loop, input_processor, state, target, drafter, choice, max_context, exactness, watcher)


def _cache_manager(config: BatchConfig, pools: Pools, has_drafter: bool) -> KVCacheManager:
    shared = BlockPool(pools.full), config.max_drafts, has_drafter
    if config.window:
        return SlidingCacheManager(*shared, BlockPool(pools.sliding), config.window, config.max_batch_tokens)
    rows = range(config.max_batch_size, config.max_batch_size + config.snapshots)
    return KVCacheManager(*shared, Snapshots(rows) if rows else None)
