"""The one loop: schedule, launch, and hand out the results of the round before."""

import time
from collections import Counter, deque
from collections.abc import Collection
from dataclasses import replace
from itertools import chain, takewhile

from draftline.engine.output import EngineStats, Update
from draftline.engine.runner.model_runner import Launched, ModelRunner
from draftline.engine.sampling.guide_masks import GuideMasks
from draftline.engine.scheduling.pacing import Pacer
from draftline.engine.scheduling.round_planner import RoundPlanner
from draftline.engine.scheduling.scheduler import Plan, Scheduler
from draftline.engine.scheduling.shape_planner import ShapePlanner
from draftline.engine.scheduling.suffix_planner import SuffixPlanner
from draftline.errors import InvalidRequest, SetupError
from draftline.kernels.records import PAGE
from draftline.rounds.batch_config import BatchConfig
from draftline.rounds.batch_state import OVERFLOWED
from draftline.rounds.spec import size_class

_DECODE_ROUNDS_PER_PREFILL = 2
"""A round with prefills lasts at least about as long as these."""


class Loop:
    def __init__(
        self,
        scheduler: Scheduler,
        planner: RoundPlanner,
        runner: ModelRunner,
        masks: GuideMasks,
        config: BatchConfig,
        pacer: Pacer,
    ) -> None:
        self.scheduler, self.planner, self.runner = scheduler, planner, runner
        self._masks, self._config, self._pacer = masks, config, pacer
        self.shapes = ShapePlanner(config, planner, scheduler.cache) if config.shaped_rounds else None
        self._suffixes = SuffixPlanner(config, planner, scheduler.cache, self.shapes) if config.suffix_drafts else None
        self._totals = EngineStats()
        self._verdicts: Counter[tuple[int, int]] = Counter()
        """Sequences' rounds, by how many drafts were offered and how many accepted."""
        self._in_flight: deque[list[Launched]] = deque()
        self._last_collected: Launched | None = None

    def step(self) -> bool:
        """Returns false once there is nothing left to do."""
        plan = self.scheduler.schedule(can_preempt=not self._in_flight)
        if plan:
            self._launch(plan)
        elif not self._in_flight:
            self._last_collected = None
            return False
        if not plan or len(self._in_flight) == self.runner.max_in_flight:
            for launched in self._in_flight.popleft():
                self._collect(launched)
                self._record_cost(launched)
        return True

    def warm_up(self, with_drafter: bool, every_length: bool = False, adapted: Collection[bool] = (False,)) -> None:
        """Runs rounds of padding, which touch no sequence's cache."""
        suffixes, shaped = self._suffixes, self.shapes.warm_up_specs() if self.shapes else ()
        for spec in chain(self.planner.warm_up_specs(every_length), suffixes.wide_specs() if suffixes else (), shaped):
            for kind in adapted:
                self.runner.run(spec._replace(adapted=kind, proposals=spec.proposals if with_drafter else None))
        for spec in suffixes.drafting_specs() if suffixes else ():
            self.runner.suffix_drafter.propose(spec)

    def stats(self) -> EngineStats:
        """For any thread."""
        scheduler, verdicts, positions = self.scheduler, list(self._verdicts.items()), range(self._config.longest)
        pool = scheduler.cache.fullest_pool
        return replace(
            self._totals,
            waiting=len(scheduler.waiting),
            running=len(scheduler.running),
            total_blocks=pool.size,
            used_blocks=pool.used,
            preemptions=scheduler.preemptions,
            draft_length=(self.shapes.latest if self.shapes else 0) or self.planner.chosen_length,
            sequence_rounds=sum(count for _, count in verdicts),
            drafted_by_position=[sum(n for (drafted, _), n in verdicts if drafted > at) for at in positions],
            accepted_by_position=[sum(n for (_, accepted), n in verdicts if accepted > at) for at in positions],
        )

    def _launch(self, plan: Plan) -> None:
        if self._in_flight:
            self._pacer.note_launch(found_idle=self._in_flight[-1][-1].download.has_arrived)
        wanted = self._pacer.rounds(len(plan.decoding))
        launch, more = self._queue(plan, wanted), wanted - _DECODE_ROUNDS_PER_PREFILL
        if plan.prefills and more > 0 and (following := self.scheduler.schedule(can_preempt=False)):
            launch += self._queue(following, more)
        self._in_flight.append(launch)

    def _queue(self, plan: Plan, most_rounds: int) -> list[Launched]:
        spec = self.planner.spec(plan)
        if self._suffixes:
            spec = self._suffixes.revise(plan, spec)
        # Each round that is launched ahead would put off a wide one.
        may_widen = plan.suffix and (plan.suffix.proposals or 0) > self._config.max_drafts
        can_repeat = most_rounds > 1 and not (plan.prefills or spec.tree or spec.strict or may_widen)
        rounds = self.scheduler.repeat(plan, most_rounds) if can_repeat else 1
        return self.runner.launch(plan, self.shapes.revise(plan, spec) if self.shapes else spec, rounds)

    def _record_cost(self, launched: Launched) -> None:
        spec, previous, self._last_collected = launched.spec, self._last_collected, launched
        if previous and not (spec.strict or spec.has_prefill):
            seconds = self._pacer.round_seconds = launched.download.seconds_after(previous.download)
            if self.shapes and spec.is_shaped:
                self.shapes.record_cost(spec, seconds)
            elif spec.drafts == (spec.proposals or 0) or spec.drafts > self._config.max_drafts:
                self.planner.policy.record_cost(size_class(len(launched.plan.sequences)), spec.drafts, seconds)

    def _collect(self, launched: Launched) -> None:
        plan, report, now_ns = launched.plan, launched.download.wait(), time.monotonic_ns()
        if launched.logprobs:
            launched.logprobs.collect_context()
        prefills, outcomes = len(plan.prefills), []
        emit = self._emit_until_overflow if self._config.may_overflow else self._emit
        for entry, (sequence, row) in enumerate(zip(plan.sequences, report, strict=True)):
            if entry < prefills and not plan.prefills[entry].is_last:
                continue
            sequence.in_flight -= 1
            count, drafted = row[:2]
            if drafted < 0:  # Its guide's masks came too late.
                continue
            if not sequence.is_done:
                if sequence.is_adaptive and entry >= prefills:
                    outcomes.append((launched.asked[entry], count - 1))
                emit(launched, entry, row[2 : 2 + count], drafted if entry >= prefills else None, now_ns)
            if sequence.guide and not launched.spec.strict:
                self._masks.follow(sequence, launched.spec, row, is_alone=len(report) == 1)
        if self.shapes and launched.spec.is_shaped:
            drafted_by = self._last_collected.spec if self._last_collected else None
            self.planner.policy.record_acceptance(self.shapes.learn(plan, launched.spec, report, drafted_by))
        elif (extra := launched.spec.drafts - self._config.max_drafts) > 0:
            self.scheduler.cache.end_widening(plan.decoding, extra)
        else:
            self.planner.policy.record_acceptance(outcomes)

    def _emit_until_overflow(
        self, launched: Launched, entry: int, accepted: list[int], drafted: int | None, now_ns: int
    ) -> None:
        sequence, sound = launched.plan.sequences[entry], list(takewhile(OVERFLOWED.__ne__, accepted))
        if sound:
            self._emit(launched, entry, sound, drafted, now_ns)
        if len(sound) < len(accepted) and not sequence.is_done:
            self.scheduler.finish(sequence)
            problem = "the model's activations overflowed float16 on this request"
            sequence.listener(SetupError(f"{problem}; start the server with --dtype bfloat16 or float32"))

    def _emit(self, launched: Launched, entry: int, accepted: list[int], drafted: int | None, now_ns: int) -> None:
        """`drafted` is None after a prefill."""
        sequence, totals = launched.plan.sequences[entry], self._totals
        usage, opening = sequence.usage, None
        if not usage.first_token_ns:
            usage.first_token_ns, opening = now_ns, sequence.opening
            totals.generated_tokens += len(opening)
            totals.prompt_tokens += sequence.prompt_length
            totals.cached_prompt_tokens += usage.reused_blocks * PAGE
        usage.last_token_ns = now_ns
        tokens, reason = sequence.append(accepted)
        totals.generated_tokens += len(tokens)
        if drafted is not None:
            passed = len(accepted) - 1
            if len(tokens) < passed:  # Drafts past the answer's end count neither for the drafter nor against it.
                drafted = passed = len(tokens)
            usage.rounds += 1
            usage.draft_tokens += drafted
            usage.accepted_draft_tokens += passed
            self._verdicts[drafted, passed] += 1
        update = Update(sequence.index, opening + tokens if opening else tokens, usage, reason)
        if reason:
            sequence.note_end(update)
        if launched.logprobs and sequence.is_scored:
            launched.logprobs.fill(entry, update, launched.download.scores)
        try:
            if sequence.guide:
                has_ended = sequence.end_token not in (None, *sequence.request.stop_token_ids)
                sequence.guide.advance(tokens, has_ended)
        except InvalidRequest as error:
            self.scheduler.finish(sequence)
            sequence.listener(error)
            return
        if reason:
            self.scheduler.finish(sequence)
        sequence.listener(update)
