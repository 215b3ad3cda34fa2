"""The one loop: schedule, launch, and hand out the results of the round before."""

import math
import time
from collections import deque

from draftline.engine.output import EngineStats, Update
from draftline.engine.runner.model_runner import Launched, ModelRunner
from draftline.engine.runner.output_download import OutputDownload
from draftline.engine.scheduling.round_planner import RoundPlanner
from draftline.engine.scheduling.scheduler import Plan, Scheduler
from draftline.engine.sequence import Sequence
from draftline.errors import InvalidRequest
from draftline.kernels.records import PAGE
from draftline.rounds.spec import size_class

_SECONDS_PER_LAUNCH = 0.005
"""The least work to launch at once, where that is possible. It is little for a new request to wait on."""
_LONGEST_USUAL_LAUNCH = 0.01


class Loop:
    def __init__(
        self,
        scheduler: Scheduler,
        planner: RoundPlanner,
        runner: ModelRunner,
        max_drafts: int,
        patience: float = 0,
        repeats_from: int = 1,
    ) -> None:
        """A prompt round can take the host longer to launch than a GPU takes to run it. After one, newcomers may
        gather for `patience` times that long, and then share the next. Batches smaller than `repeats_from` are
        launched a round at a time."""
        self.scheduler, self._planner, self._runner, self._patience = scheduler, planner, runner, patience
        self._repeats_from = repeats_from
        self.totals = EngineStats(drafted_by_position=[0] * max_drafts, accepted_by_position=[0] * max_drafts)
        self._in_flight: deque[list[Launched]] = deque()
        self._last_collected: OutputDownload | None = None
        self._patient_until = self._launch_seconds = 0.0
        self._round_seconds = _SECONDS_PER_LAUNCH

    def step(self) -> bool:
        """Returns false once there is nothing left to do."""
        plan = self.scheduler.next_plan(is_patient=time.perf_counter() < self._patient_until)
        if plan:
            self._launch(plan)
        elif not self._in_flight:
            self._last_collected = None
            return False
        if not plan or len(self._in_flight) == self._runner.max_in_flight:
            self._collect(self._in_flight.popleft())
        return True

    def warm_up(self, with_drafter: bool, every_kind: bool = False) -> None:
        """Runs rounds of padding, which touch no sequence's cache."""
        for spec in self._planner.warm_up_specs(every_kind):
            self._runner.warm_up(spec if with_drafter else spec._replace(proposals=None), by_stage=every_kind)

    def _launch(self, plan: Plan) -> None:
        # On a busy host a launch takes longer, and must bring more work for the GPU to outlast the next.
        wanted = math.ceil(max(_SECONDS_PER_LAUNCH, 2 * self._launch_seconds) / self._round_seconds)
        if len(plan.decoding) < self._repeats_from:
            wanted = 1
        self._in_flight.append(rounds := self._runner.launch_several(plan, self._planner.spec(plan), wanted))
        now = time.perf_counter()
        if plan.prefills:
            self._patient_until = now + self._patience * min(now - rounds[0].start, _LONGEST_USUAL_LAUNCH)
        else:
            self._launch_seconds = now - rounds[0].start

    def _collect(self, rounds: list[Launched]) -> None:
        for launched in rounds:
            self._collect_round(launched)
            self._record_cost(launched)

    def _record_cost(self, launched: Launched) -> None:
        spec, previous, self._last_collected = launched.spec, self._last_collected, launched.download
        if previous and not (spec.strict or spec.chunks):
            self._round_seconds = launched.download.seconds_after(previous)
            if spec.drafts == (spec.proposals or 0):
                batch = size_class(len(launched.plan.sequences))
                self._planner.policy.record_cost(batch, spec.drafts, self._round_seconds)

    def _collect_round(self, launched: Launched) -> None:
        plan, spec, policy = launched.plan, launched.spec, self._planner.policy
        report = launched.download.wait()[: len(plan.sequences)].tolist()
        now_ns = time.monotonic_ns()
        for scores in launched.scores.values():
            scores.collect_context()
        outcomes = []
        for place in range(spec.unfinished, len(report)):
            sequence, (count, drafted, *tokens) = plan.sequences[place], report[place]
            sequence.in_flight -= 1
            if sequence.is_done:
                continue
            if sequence.is_adaptive and place >= len(spec.chunks):
                outcomes.append((launched.asked[place], count - 1))
            self._emit(launched, place, tokens[:count], drafted, now_ns)
        policy.record_acceptance(outcomes)

    def _count_round(self, sequence: Sequence, drafted: int, accepted: int, kept: int) -> None:
        usage, totals = sequence.usage, self.totals
        if kept < accepted:  # Drafts past the answer's end count neither for the drafter nor against it.
            drafted = accepted = kept
        usage.rounds += 1
        usage.draft_tokens += drafted
        usage.accepted_draft_tokens += accepted
        totals.sequence_rounds += 1
        for position in range(drafted):
            totals.drafted_by_position[position] += 1
            totals.accepted_by_position[position] += position < accepted

    def _emit(self, launched: Launched, place: int, accepted: list[int], drafted: int, now_ns: int) -> None:
        sequence = launched.plan.sequences[place]
        usage = sequence.usage
        if not usage.first_token_ns:
            usage.first_token_ns = now_ns
            self.totals.prompt_tokens += sequence.prompt_length
            self.totals.cached_prompt_tokens += usage.reused_blocks * PAGE
        usage.last_token_ns = now_ns
        tokens, reason = sequence.append(accepted)
        self.totals.generated_tokens += len(tokens)
        if place >= len(launched.spec.chunks):
            self._count_round(sequence, drafted, len(accepted) - 1, len(tokens))
        update = Update(sequence.index, tokens, usage, reason)
        if scores := launched.scores.get(place):
            scores.fill(update)
        try:
            if sequence.guide:
                has_ended = reason == "stop" and not sequence.end_ids.isdisjoint(accepted[len(tokens) :][:1])
                drafts = launched.guide_tails[place][len(accepted) :].tolist()
                sequence.guide.advance(tokens, drafts, has_ended)
        except InvalidRequest as error:
            self.scheduler.finish(sequence)
            sequence.listener(error)
            return
        if reason:
            self.scheduler.finish(sequence)
        sequence.listener(update)
