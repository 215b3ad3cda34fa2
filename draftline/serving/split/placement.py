"""The split placement: the loop reaches `target_model` and `draft_model` by BLS."""

import dataclasses
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from draftline.config import Settings
from draftline.drafters.choice import DrafterChoice
from draftline.engine.kv_cache.sizing import most_rounds_per_launch
from draftline.engine.placement import draft_model_settings
from draftline.models.language import LanguageCheckpoint
from draftline.rounds.batch_state import BatchConfig, BatchState
from draftline.rounds.spec import RoundSpec
from draftline.rounds.stages import CacheCost, Drafter, Target
from draftline.serving import bls
from draftline.serving.split.messages import DRAFT_MODEL_ALONE, MAIN, Attachment, pack, unpack
from draftline.serving.split.semaphore import COUNTER_BYTES, GpuSemaphore
from draftline.serving.split.shared_state import create_buffer

_queueing = threading.RLock()
"""The loop of a draft model that is served alone shares both processes' streams with the main one. If it queued
its work among the rounds of one call, each process would wait for the other."""


class SplitPlacement:
    is_colocated, launch_seconds = False, 0.004

    def __init__(self, settings: Settings, target_model: str = "target_model", stage: str = MAIN) -> None:
        self._settings, self._target_model, self._stage = settings, target_model, stage
        self.buffer_handle = ""
        self.rounds_per_call = 1

    def load(self, target: LanguageCheckpoint, choice: DrafterChoice, live_vocab: int) -> tuple[Target, Drafter | None]:
        drafter = None if choice.kind == "none" else RemoteStage(self, "draft_model", MAIN, number=1)
        return RemoteStage(self, self._target_model, self._stage), drafter

    def make_state(self, config: BatchConfig, device: torch.device) -> BatchState:
        """The counters of the two semaphores follow the batch state."""
        buffer, self.buffer_handle = create_buffer(config.nbytes + 2 * COUNTER_BYTES, device)
        return BatchState(config, buffer).clear()

    def rounds_per_launch(self, target: LanguageCheckpoint, choice: DrafterChoice) -> int:
        return most_rounds_per_launch(self._settings, target, choice)

    @contextmanager
    def repeating(self, rounds: int) -> Iterator[None]:
        with _queueing:
            self.rounds_per_call = rounds
            try:
                yield
            finally:
                self.rounds_per_call = 1

    def of_draft_model(self) -> "SplitPlacement":
        return SplitPlacement(draft_model_settings(self._settings), "draft_model", DRAFT_MODEL_ALONE)


class RemoteStage:
    """A target or a drafter in another process. A call returns once its work is queued there."""

    def __init__(self, placement: SplitPlacement, model: str, stage: str, number: int = 0) -> None:
        self._placement, self._model, self._stage, self._number = placement, model, stage, number
        self._secret = secrets.token_hex(16)
        self._queued_there = 0

    def cache_cost(self) -> CacheCost:
        return CacheCost(*self._call("cache_cost", None))

    def attach(self, state: BatchState, blocks: int) -> None:
        counters = state.config.nbytes + self._number * COUNTER_BYTES
        self._semaphore = GpuSemaphore(state.buffer[counters:], is_caller=True)
        config, handle = dataclasses.asdict(state.config), self._placement.buffer_handle
        self._call("attach", Attachment(config, str(state.device), handle, len(state.buffer), counters, blocks))

    def forward(self, spec: RoundSpec) -> None:
        self._run("forward", spec)

    def keep_paths(self, spec: RoundSpec) -> None:
        self._run("keep_paths", spec)

    def propose(self, spec: RoundSpec) -> None:
        self._run("propose", spec)

    def _run(self, method: str, spec: RoundSpec) -> None:
        with _queueing:
            self._semaphore.signal()
            if not self._queued_there:
                self._queued_there = self._placement.rounds_per_call
                self._call(method, (spec, self._queued_there))
            self._queued_there -= 1
            self._semaphore.wait()

    def _call(self, method: str, argument: Any) -> Any:
        control = pack([self._stage, self._secret, method, argument])
        return unpack(bls.call(self._model, {"control": control}, ["reply"])["reply"])
