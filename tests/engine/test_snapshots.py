"""The books of a hybrid's snapshots, without any tensor."""

import random

from hypothesis import given, settings
from hypothesis import strategies as st

from draftline.engine.kv_cache import snapshots as snapshotting
from draftline.engine.kv_cache.blocks import BlockPool
from draftline.engine.kv_cache.manager import KVCacheManager
from draftline.engine.kv_cache.snapshots import Snapshots
from draftline.engine.request import ClientDrafts
from draftline.engine.scheduling import scheduler as scheduling
from draftline.engine.scheduling.edit_pool import EditPool
from draftline.engine.scheduling.scheduler import Scheduler
from tests.engine.pretend_loop import MAX_DRAFTS, PretendLoop
from tests.support.engine import sequence_for


class PretendHybrid(PretendLoop):
    """A state is the text that it has taken in."""

    def __init__(self, scheduler, rng):
        super().__init__(scheduler, rng)
        self.rows, self.held, self.sources, self.resumed, self.last_plan = {}, {}, {}, set(), None

    def run(self, plan):
        if plan is not self.last_plan:
            self.held |= {sequence: sequence.num_cached_tokens for sequence in plan.admitted}
            self.sources |= {sequence: sequence.source_row for sequence in plan.admitted}
        self.last_plan = plan
        for sequence in plan.sequences:
            if self.held[sequence] and sequence in self.sources:
                assert self.rows[self.sources[sequence]] == self.texts[sequence][: self.held[sequence]]
                self.resumed.add("answer" if self.held[sequence] > 112 else "prompt")
            self.sources.pop(sequence, None)
        ends = {chunk.sequence: chunk.end for chunk in plan.prefills}
        for sequence in plan.sequences:
            text, (mark, row) = self.texts[sequence], sequence.mark
            settled = min(ends.get(sequence, len(text)), len(text) - 1)
            if self.held[sequence] < mark <= settled:
                self.rows[row] = text[:mark]
            self.held[sequence] = settled
        return super().run(plan)


def test_a_sequence_resumes_from_its_own_text_and_every_row_comes_back(monkeypatch):
    monkeypatch.setattr(snapshotting, "ANSWER_STEP", 32)
    monkeypatch.setattr(snapshotting, "PROMPT_STEP", 48)
    monkeypatch.setattr(scheduling, "_HORIZON", 0)
    resumed = set()

    @settings(derandomize=True, deadline=None, max_examples=40)
    @given(st.integers(0, 10**6), st.integers(20, 60), st.integers(1, 9), st.integers(4, 150))
    def check(seed, blocks, rows, budget):
        rng, snapshots = random.Random(seed), Snapshots(range(1, 1 + rows))
        scheduler = Scheduler(KVCacheManager(BlockPool(blocks), MAX_DRAFTS, True, snapshots), EditPool(1), 4, budget)
        loop, stem, everyone = PretendHybrid(scheduler, rng), [rng.randrange(3) for _ in range(110)], []
        while len(everyone) < 12 or scheduler.running or scheduler.waiting:
            if len(everyone) < 12 and rng.random() < 0.1:
                turns = [s.text().tolist()[:200] for s in everyone if s.is_done]
                prompt = rng.choice([stem[: rng.randint(1, 110)], *turns[-1:]])
                drafts = rng.choice([None] * 5 + [ClientDrafts((1,))])
                everyone.append(sequence_for(prompt, rng.randint(1, 80), client_drafts=drafts))
                scheduler.add(everyone[-1])
            if rng.random() < 0.01 and (live := [*scheduler.running, *scheduler.waiting]):
                scheduler.finish(rng.choice(live))
            loop.step()
        scheduler.cache.begin_round()
        assert sorted(snapshots._take() for _ in range(rows)) == list(range(1, 1 + rows))
        resumed.update(loop.resumed)

    check()
    assert resumed == {"prompt", "answer"}
