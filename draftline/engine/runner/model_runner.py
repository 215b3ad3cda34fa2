"""Launches a round: verify, accept, draft. Nothing here waits for a GPU."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import cycle

import numpy as np

from draftline.engine.runner.input_upload import InputUploader
from draftline.engine.runner.output_download import OutputDownload
from draftline.engine.sampling.acceptance import Acceptor
from draftline.engine.sampling.logprobs import Logprobs, download
from draftline.engine.sampling.sampler import Sampler
from draftline.engine.scheduling.scheduler import Plan
from draftline.engine.sequence import Sequence
from draftline.rounds.batch_state import BatchState
from draftline.rounds.spec import RoundSpec
from draftline.rounds.stages import Drafter, Target


@dataclass
class Launched:
    plan: Plan
    spec: RoundSpec
    download: OutputDownload
    start: float
    asked: list[int]
    """Per sequence, how many of the drafts in this round the drafter had been asked for."""
    scores: dict[int, Logprobs] = field(default_factory=dict)
    guide_tails: dict[int, np.ndarray] = field(default_factory=dict)
    """Per guided sequence, its new tokens followed by its new drafts."""


class ModelRunner:
    def __init__(
        self,
        state: BatchState,
        uploader: InputUploader,
        target: Target,
        acceptor: Acceptor,
        drafter: Drafter | None,
        is_one_graph: bool,
        repeating: Callable[[int], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self._state, self._uploader, self._is_one_graph = state, uploader, is_one_graph
        self._target, self._acceptor, self._drafter, self._repeating = target, acceptor, drafter, repeating
        # A CPU has nothing to overlap with, and would only waste a round at each answer's end.
        self.max_in_flight = 2 if state.device.type == "cuda" else 1
        in_use = self.max_in_flight * state.config.rounds_per_launch + 1  # With the one that they are timed from.
        self._downloads = cycle([OutputDownload(state.report) for _ in range(in_use)])

    def launch(self, plan: Plan, spec: RoundSpec) -> Launched:
        asked = [min(sequence.proposed, spec.drafts) for sequence in plan.sequences]
        launched = Launched(plan, spec, next(self._downloads), time.perf_counter(), asked)
        self._uploader.upload(plan, spec)
        for sequence in plan.admitted:
            self._acceptor.admit(sequence)
        for sequence in plan.sequences:
            sequence.proposed = spec.proposals or 0
            if spec.proposals is None:
                sequence.pass_drafter_by()
        special = {place: s for place, s in enumerate(plan.sequences) if s.is_scored or s.is_controlled}
        if special:
            self._run_with_extras(launched, special)
        else:
            self.run(spec)
        launched.download.post()
        return launched

    def launch_several(self, plan: Plan, spec: RoundSpec, wanted: int) -> list[Launched]:
        """Up to `wanted` rounds in a row; one alone unless they are all replays of the same graphs."""
        rounds = min(wanted, self._state.config.rounds_per_launch)
        if rounds == 1 or not _can_repeat(plan, spec):
            return [self.launch(plan, spec)]
        rounds = min(rounds, 1 + max(s.max_tokens - len(s.tokens) - s.in_flight for s in plan.decoding))
        for sequence in plan.decoding:
            sequence.in_flight += rounds - 1
        with self._repeating(rounds):
            return [self.launch(plan, spec) for _ in range(rounds)]

    def run(self, spec: RoundSpec) -> None:
        if self._is_one_graph:
            self._state.graphs.run("round", spec, self._run_stages)
        else:
            self._run_stages(spec)

    def warm_up(self, spec: RoundSpec, by_stage: bool) -> None:
        """`by_stage` adds the graphs of rounds with extras."""
        self.run(spec)
        if by_stage and self._is_one_graph and spec.is_static:
            self._run_stages(spec)

    def _run_stages(self, spec: RoundSpec) -> None:
        self._target.forward(spec)
        self._accept_and_draft(spec)

    def _accept_and_draft(self, spec: RoundSpec) -> None:
        self._acceptor.accept(spec)
        if spec.tree and spec.decoding:
            self._target.keep_paths(spec)
        if self._drafter and spec.proposals is not None:
            self._drafter.propose(spec)

    def _run_with_extras(self, launched: Launched, special: dict[int, Sequence]) -> None:
        """The same stages, each its own graph, with the work that few requests need between them."""
        state, spec = self._state, launched.spec
        self._target.forward(spec)
        launched.scores = {place: Logprobs(state, spec, place, s) for place, s in special.items() if s.is_scored}
        controlled = {place: s for place, s in special.items() if s.is_controlled and place >= spec.unfinished}
        if controlled:
            Sampler(state, spec).apply(controlled)
        self._accept_and_draft(spec)
        for scores in launched.scores.values():
            scores.complete()
        for place, sequence in controlled.items():
            if sequence.guide:
                known = sequence.prompt_length + len(sequence.tokens)
                tail = state.tokens[sequence.slot, known : known + 2 * (state.config.max_drafts + 1)]
                launched.guide_tails[place] = download(tail)


def _can_repeat(plan: Plan, spec: RoundSpec) -> bool:
    if plan.prefills or plan.admitted or spec.given or spec.tree or spec.strict:
        return False
    return not any(sequence.is_scored or sequence.is_controlled for sequence in plan.decoding)
