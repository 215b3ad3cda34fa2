"""Stands in for the loop and the device, so that a scheduler's books can be checked without any tensor."""

from collections import Counter, deque

import pytest

from draftline.kernels.records import PAGE

MAX_DRAFTS, ROUNDS_PER_LAUNCH = 3, 3
OVERRUN = (2 * ROUNDS_PER_LAUNCH + 1) * (MAX_DRAFTS + 1)


def next_token(text):
    return hash(text) % 3


class PretendLoop:
    """Its device runs each round at once, but the host learns the results a launch later. A cell of its cache holds
    the whole text that was written up to it."""

    def __init__(self, scheduler, rng):
        self.scheduler, self.rng, self.cache, self.texts, self.in_flight = scheduler, rng, {}, {}, deque()

    def step(self):
        plan = self.scheduler.schedule(can_preempt=not self.in_flight)
        if plan:
            self.check_books()
            self.texts |= {sequence: tuple(sequence.prefill_ids.tolist()) for sequence in plan.admitted}
            can_repeat = not plan.prefills and not plan.decoding[0].request.client_drafts
            rounds = self.scheduler.repeat(plan, self.rng.randint(1, ROUNDS_PER_LAUNCH)) if can_repeat else 1
            self.in_flight.append([result for _ in range(rounds) for result in self.run(plan)])
        elif not self.in_flight:
            return False
        if not plan or len(self.in_flight) == 2:
            for sequence, tokens in self.in_flight.popleft():
                sequence.in_flight -= 1
                if not sequence.is_done and sequence.append(tokens)[1]:
                    self.scheduler.finish(sequence)
        return True

    def run(self, plan):
        work = [(*chunk, 0) for chunk in plan.prefills]
        work += [
            (s, len(self.texts[s]) - 1, len(self.texts[s]), self.rng.randint(0, MAX_DRAFTS)) for s in plan.decoding
        ]
        holders = Counter(block for sequence in self.scheduler.running for block in sequence.blocks)
        results = []
        for sequence, start, end, accepted in work:
            text, has_tokens = self.texts[sequence], end == len(self.texts[sequence])
            for _ in range(has_tokens * (accepted + 1)):
                text += (next_token(text),)
            self.write(sequence, range(start, end + accepted), text)
            if has_tokens:
                # Rejected drafts, then the drafter's steps.
                spoiled = range(end + accepted, len(text) + MAX_DRAFTS)
                self.write(sequence, spoiled, None)
                assert all(holders[sequence.blocks[position // PAGE]] == 1 for position in spoiled)
                results.append((sequence, list(text[end:])))
                self.texts[sequence] = text
        for sequence, _, end, _ in work:
            assert all(self.cache[cell(sequence, at)] == self.texts[sequence][: at + 1] for at in range(end))
        return results

    def write(self, sequence, positions, text):
        self.cache |= {cell(sequence, position): text and text[: position + 1] for position in positions}

    def check_books(self):
        running, pool = self.scheduler.running, self.scheduler.cache.pool
        assert len({sequence.slot for sequence in running}) == len(running)
        assert all(len(set(sequence.blocks)) == len(sequence.blocks) for sequence in running)
        held = {block for sequence in running for block in sequence.blocks}
        assert pool.used == len(held) and held <= set(range(1, pool.size + 1))
        assert not any(sequence.blocks for sequence in self.scheduler.waiting)


def cell(sequence, position):
    return sequence.blocks[position // PAGE], position % PAGE


def run_until(loop, is_reached):
    for _ in range(2000):
        if is_reached():
            return
        loop.step()
    pytest.fail("it never happened")
