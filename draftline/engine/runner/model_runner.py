"""Launches a round: verify, accept, draft. Nothing here waits for a GPU."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import cycle

import numpy as np

from draftline.engine.runner.input_upload import Stager
from draftline.engine.runner.output_download import Mailbox
from draftline.engine.sampling.acceptance import Acceptor
from draftline.engine.sampling.logprobs import Scores, download
from draftline.engine.sampling.sampler import Controls
from draftline.engine.scheduling.scheduler import Plan
from draftline.engine.sequence import Sequence
from draftline.rounds.batch_state import Board
from draftline.rounds.spec import Shape
from draftline.rounds.stages import Drafter, Target


@dataclass
class Launched:
    plan: Plan
    shape: Shape
    mailbox: Mailbox
    start: float
    asked: list[int]
    """Per sequence, how many of the drafts in this round the drafter had been asked for."""
    scores: dict[int, Scores] = field(default_factory=dict)
    guide_tails: dict[int, np.ndarray] = field(default_factory=dict)
    """Per guided sequence, its new tokens followed by its new drafts."""


class Runner:
    def __init__(
        self,
        board: Board,
        stager: Stager,
        target: Target,
        acceptor: Acceptor,
        drafter: Drafter | None,
        is_one_graph: bool,
        repeating: Callable[[int], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self._board, self._stager, self._is_one_graph = board, stager, is_one_graph
        self._target, self._acceptor, self._drafter, self._repeating = target, acceptor, drafter, repeating
        # A CPU has nothing to overlap with, and would only waste a round at each answer's end.
        self.max_in_flight = 2 if board.device.type == "cuda" else 1
        in_use = self.max_in_flight * board.spec.rounds_per_launch + 1  # With the one that they are timed from.
        self._mailboxes = cycle([Mailbox(board.report) for _ in range(in_use)])

    def launch(self, plan: Plan, shape: Shape) -> Launched:
        asked = [min(sequence.proposed, shape.drafts) for sequence in plan.sequences]
        launched = Launched(plan, shape, next(self._mailboxes), time.perf_counter(), asked)
        self._stager.stage(plan, shape)
        for sequence in plan.admitted:
            self._acceptor.admit(sequence)
        for sequence in plan.sequences:
            sequence.proposed = shape.proposals or 0
            if shape.proposals is None:
                sequence.pass_drafter_by()
        special = {place: s for place, s in enumerate(plan.sequences) if s.is_scored or s.is_controlled}
        if special:
            self._run_with_extras(launched, special)
        else:
            self.run(shape)
        launched.mailbox.post()
        return launched

    def launch_several(self, plan: Plan, shape: Shape, wanted: int) -> list[Launched]:
        """Up to `wanted` rounds in a row; one alone unless they are all replays of the same graphs."""
        rounds = min(wanted, self._board.spec.rounds_per_launch)
        if rounds == 1 or not _can_repeat(plan, shape):
            return [self.launch(plan, shape)]
        rounds = min(rounds, 1 + max(s.max_tokens - len(s.tokens) - s.in_flight for s in plan.generating))
        for sequence in plan.generating:
            sequence.in_flight += rounds - 1
        with self._repeating(rounds):
            return [self.launch(plan, shape) for _ in range(rounds)]

    def run(self, shape: Shape) -> None:
        if self._is_one_graph:
            self._board.graphs.run("round", shape, self._run_stages)
        else:
            self._run_stages(shape)

    def warm_up(self, shape: Shape, by_stage: bool) -> None:
        """`by_stage` adds the graphs of rounds with extras."""
        self.run(shape)
        if by_stage and self._is_one_graph and shape.is_static:
            self._run_stages(shape)

    def _run_stages(self, shape: Shape) -> None:
        self._target.forward(shape)
        self._accept_and_draft(shape)

    def _accept_and_draft(self, shape: Shape) -> None:
        self._acceptor.accept(shape)
        if shape.tree and shape.generating:
            self._target.keep_paths(shape)
        if self._drafter and shape.proposals is not None:
            self._drafter.propose(shape)

    def _run_with_extras(self, launched: Launched, special: dict[int, Sequence]) -> None:
        """The same stages, each its own graph, with the work that few requests need between them."""
        board, shape = self._board, launched.shape
        self._target.forward(shape)
        launched.scores = {place: Scores(board, shape, place, s) for place, s in special.items() if s.is_scored}
        controlled = {place: s for place, s in special.items() if s.is_controlled and place >= shape.unfinished}
        if controlled:
            Controls(board, shape).apply(controlled)
        self._accept_and_draft(shape)
        for scores in launched.scores.values():
            scores.complete()
        for place, sequence in controlled.items():
            if sequence.guide:
                known = sequence.prompt_length + len(sequence.tokens)
                tail = board.tokens[sequence.slot, known : known + 2 * (board.spec.max_drafts + 1)]
                launched.guide_tails[place] = download(tail)


def _can_repeat(plan: Plan, shape: Shape) -> bool:
    if plan.readings or plan.admitted or shape.given or shape.tree or shape.strict:
        return False
    return not any(sequence.is_scored or sequence.is_controlled for sequence in plan.generating)
