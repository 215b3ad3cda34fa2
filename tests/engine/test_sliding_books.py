"""The pool of the sliding layers, without any tensor."""

import random

import numpy as np
import pytest

from draftline.config import Settings
from draftline.engine.kv_cache.blocks import BlockPool
from draftline.engine.kv_cache.sizing import pool_blocks, within_pools
from draftline.engine.kv_cache.sliding import SlidingCacheManager, most_sliding_blocks
from draftline.engine.request import ClientDrafts
from draftline.engine.scheduling import scheduler as scheduling
from draftline.engine.scheduling.edit_pool import EditPool
from draftline.kernels.records import PAGE
from draftline.prompts.prompt import Prompt
from draftline.rounds.batch_config import BatchConfig
from draftline.rounds.stages import CacheCost
from tests.engine.pretend_loop import MAX_DRAFTS, OVERRUN, PretendLoop, next_token, run_until
from tests.support.engine import sequence_for


class SlidingLoop(PretendLoop):
    """Each write goes to both caches, and each run then reads its whole window back. No chunk may end in a span."""

    def __init__(self, rng, window, budget, spare=0, slots=8, blocks=200):
        self.budget, self.most = budget, most_sliding_blocks(window, budget + OVERRUN)
        self.pool, self.window, self.sliding_cache, self.hits = BlockPool(self.most + spare), window, {}, 0
        cache = SlidingCacheManager(BlockPool(blocks), MAX_DRAFTS, True, self.pool, window, budget)
        super().__init__(scheduling.Scheduler(cache, EditPool(1), slots, budget, break_even=40), rng)

    def cell(self, sequence, position):
        assert position // PAGE >= sequence.passed_pages
        return sequence.sliding_blocks[position // PAGE], position % PAGE

    def write(self, sequence, positions, text):
        super().write(sequence, positions, text)
        self.sliding_cache |= {self.cell(sequence, at): text and text[: at + 1] for at in positions}

    def run(self, plan):
        work = [*plan.prefills, *((s, len(self.texts[s]) - 1, len(self.texts[s])) for s in plan.decoding)]
        self.hits += sum(sequence.num_cached_tokens > self.window + PAGE for sequence in plan.admitted)
        assert sum(end - start for _, start, end in plan.prefills) <= self.budget
        assert not any(end in span[1:] for s, _, end in plan.prefills for span in s.request.prompt.spans)
        results = super().run(plan)
        for sequence, start, end in work:
            for at in range(max(start - self.window + 1, 0), end):
                assert self.sliding_cache[self.cell(sequence, at)] == self.texts[sequence][: at + 1]
        return results

    def check_books(self):
        super().check_books()
        held = [sequence.sliding_blocks[sequence.passed_pages :] for sequence in self.scheduler.running]
        assert all(len(set(blocks)) == len(blocks) <= self.most for blocks in held)
        assert self.pool.used == len({block for blocks in held for block in blocks})

    def serve(self, prompt, max_tokens=4):
        self.scheduler.add(sequence := sequence_for(prompt, max_tokens))
        run_until(self, lambda: sequence.is_done)
        return sequence


def test_every_sequence_reads_its_own_window_and_every_block_comes_back(monkeypatch):
    preempted = hits = 0
    for seed in range(30):
        rng = random.Random(seed)
        monkeypatch.setattr(scheduling, "_HORIZON", rng.choice([0, 64]))
        sizes = rng.choice([1, 17, 18, 40]), rng.randint(4, 70), rng.choice([0, 3, 12]), rng.randint(1, 8)
        loop, everyone = SlidingLoop(rng, *sizes, blocks=rng.choice([24, 200])), []
        scheduler, stems = loop.scheduler, [[rng.randrange(3) for _ in range(150)] for _ in range(2)]
        while len(everyone) < 10 or scheduler.running or scheduler.waiting:
            if len(everyone) < 10 and rng.random() < 0.2:
                answered = [sequence.text().tolist() for sequence in everyone if sequence.length < 200]
                prompt = rng.choice([*answered, *(stem[: rng.randint(1, 150)] for stem in stems)])
                size = rng.randint(2, loop.budget)
                spans = tuple(
                    range(at, at + size) for at in range(3, len(prompt) - size, size + 1) if rng.random() < 0.3
                )
                prompt = Prompt(np.array(prompt, np.int32), spans=spans)
                drafts = rng.choice([None] * 4 + [ClientDrafts((1,))])
                everyone.append(
                    sequence_for(prompt, rng.randint(1, 80), priority=rng.randint(0, 1), client_drafts=drafts)
                )
                scheduler.add(everyone[-1])
            if rng.random() < 0.01 and scheduler.running:
                scheduler.finish(rng.choice(scheduler.running))
            assert loop.step() or not (scheduler.running or scheduler.waiting)
        for sequence in everyone:
            text = tuple(sequence.text().tolist())
            assert all(text[at] == next_token(text[:at]) for at in range(sequence.prompt_length, len(text)))
        assert sorted(loop.pool.take(loop.pool.size)) == list(range(1, loop.pool.size + 1))
        preempted, hits = preempted + bool(scheduler.preemptions), hits + loop.hits
    assert preempted > 10 and hits > 20


def text(length, seed):
    return random.Random(seed).choices(range(3), k=length)


def test_a_long_text_leaves_another_chats_next_turn_in_the_cache():
    loop = SlidingLoop(random.Random(0), 32, 32, spare=12)
    chat = loop.serve(text(200, 0), 70)
    loop.serve(text(600, 1))
    assert loop.serve([*chat.text(), 1, 2]).num_cached_tokens == 256
    assert loop.serve(text(190, 0)).num_cached_tokens == 176


def test_a_shared_opening_is_cached_from_its_third_use_on():
    loop = SlidingLoop(random.Random(0), 32, 32, spare=12)
    for seed in range(10, 20):  # Until no block is blank.
        loop.serve(text(40, seed))
    assert [loop.serve(text(100, 0) + text(400, n)).num_cached_tokens for n in (1, 2, 3)] == [0, 0, 96]


@pytest.mark.parametrize("seed", range(20))
def test_the_pools_fit_their_memory_and_hold_the_context(seed):
    rng = random.Random(seed)
    context, window, gib = rng.choice([2000, 2**17]), rng.choice([512, 4096]), rng.choice([0.5, 3, 10, 60])
    config = BatchConfig(128, 2048, context, 5, 8, 8, (), 0, 1, (), "bfloat16", False, window=window)
    target, head = (
        CacheCost("cpu", rng.choice([0, 80 * 2**14]), 0, 800 * 2**14),
        CacheCost("cpu", rng.choice([0, 2**17]), 0),
    )
    pools = pool_blocks(Settings(engine={"kv_cache_gib": gib}), config, [target, head])
    taken = pools.full * (target.block_bytes + head.block_bytes) + pools.sliding * target.sliding_block_bytes
    assert 0.6 * gib < taken / 2**30 <= gib
    whole = within_pools(config, pools).capacity // PAGE
    assert pools.full >= whole and pools.sliding >= min(whole, most_sliding_blocks(window, 2048 + config.overrun))


def test_a_context_that_is_asked_for_takes_room_from_the_windows():
    config = BatchConfig(128, 2048, 80_000, 5, 8, 8, (), 0, 1, (), "bfloat16", False, window=1024)

    def context(asked):
        settings = Settings(engine={"kv_cache_gib": 10, "max_context": asked})
        return within_pools(
            config, pool_blocks(settings, config, [CacheCost("cpu", 80 * 2**14, 0, 800 * 2**14)])
        ).max_context

    assert context(None) < 40_000 and context(80_000) == 80_000
