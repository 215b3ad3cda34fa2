"""Launches a round: one upload, then verify, accept and draft, then one download. Nothing here waits for a GPU."""

from typing import NamedTuple

from draftline.drafters.suffix import SuffixDrafter
from draftline.engine.placement import Placement
from draftline.engine.runner.input_upload import InputUploader
from draftline.engine.runner.output_download import OutputDownload, OutputDownloader
from draftline.engine.sampling.acceptance import Acceptor
from draftline.engine.sampling.logprobs import Logprobs
from draftline.engine.sampling.sampler import Sampler
from draftline.engine.scheduling.scheduler import Plan
from draftline.rounds.batch_config import LAUNCHES_IN_FLIGHT
from draftline.rounds.batch_state import BatchState
from draftline.rounds.spec import RoundSpec
from draftline.rounds.stages import Drafter, Target


class Launched(NamedTuple):
    plan: Plan
    spec: RoundSpec
    download: OutputDownload
    asked: list[int]
    """Per entry, how many of the drafts in this round the drafter had been asked for."""
    logprobs: Logprobs | None


class ModelRunner:
    def __init__(
        self,
        state: BatchState,
        uploader: InputUploader,
        target: Target,
        sampler: Sampler,
        acceptor: Acceptor,
        drafter: Drafter | None,
        placement: Placement,
        is_one_graph: bool,
    ) -> None:
        self._state, self._uploader, self._placement, self._is_one_graph = state, uploader, placement, is_one_graph
        self._target, self._sampler, self._acceptor, self._drafter = target, sampler, acceptor, drafter
        self.suffix_drafter = SuffixDrafter(state)
        # A CPU has nothing to overlap with, and would only waste a round at each answer's end.
        self.max_in_flight = LAUNCHES_IN_FLIGHT if state.device.type == "cuda" else 1
        self._downloader = OutputDownloader(state, sampler.scores, LAUNCHES_IN_FLIGHT * state.config.rounds_per_launch)

    def launch(self, plan: Plan, spec: RoundSpec, rounds: int = 1) -> list[Launched]:
        """Several rounds must be decode rounds, and replays of the same graphs."""
        for sequence in plan.admitted:
            self._sampler.admit(sequence)
            self._acceptor.admit(sequence)
        self._uploader.upload(plan, spec)
        return [self._launch_round(plan, spec) for _ in range(rounds)]

    def run(self, spec: RoundSpec) -> None:
        if self._is_one_graph:
            self._state.graphs.run("round", spec, self._run_stages)
        else:
            self._run_stages(spec)

    def _launch_round(self, plan: Plan, spec: RoundSpec) -> Launched:
        asked = [min(sequence.proposed, spec.drafts) for sequence in plan.sequences]
        for sequence in plan.sequences:
            sequence.proposed = spec.proposals or 0
            if spec.proposals is None:
                sequence.pass_drafter_by()
        if spec.strict:  # The ratio test takes each client's own logits, so it cannot be in a graph.
            self._target.forward(spec)
            self._sampler.judge_client_drafts(spec, plan.decoding)
            self._acceptor.accept(spec)
        else:
            self.run(spec)
        if plan.suffix:
            self.suffix_drafter.propose(plan.suffix)
        is_scored = spec.controlled and any(sequence.is_scored for sequence in plan.sequences)
        logprobs = Logprobs(self._state, self._sampler, plan, spec) if is_scored else None
        is_guided = spec.controlled and any(sequence.guide for sequence in plan.sequences)
        columns = None if is_guided else 2 + spec.width  # Only guides read the next drafts.
        download = self._downloader.post(len(plan.sequences), columns, logprobs.entries if logprobs else range(0))
        return Launched(plan, spec, download, asked, logprobs)

    def _run_stages(self, spec: RoundSpec) -> None:
        self._target.forward(spec)
        spec = spec._replace(scored=None, adapted=False)
        self._acceptor.accept(spec)
        if spec.tree:
            self._target.keep_paths(spec)
        if self._drafter and spec.proposals is not None:
            self._drafter.propose(spec)
            if self._placement.is_colocated:  # Split, the drafter's process does, to spare the GPU a switch.
                self._state.report_drafts(spec)
