"""The split placement: the loop reaches `target_model` and `draft_model` by BLS."""

import dataclasses
import secrets
import threading
from collections.abc import Callable
from typing import Any

import torch

from draftline.config import Settings
from draftline.drafters.choice import DrafterChoice
from draftline.drafters.heads.head_files import watched_folder
from draftline.drafters.heads.live_head import ReplaceableHead
from draftline.engine.placement import draft_model_settings
from draftline.models.adapters.projection import Module
from draftline.models.language import LanguageCheckpoint
from draftline.rounds.batch_config import BatchConfig
from draftline.rounds.batch_state import BatchState
from draftline.rounds.exactness import Exactness
from draftline.rounds.spec import RoundSpec
from draftline.rounds.stages import CacheCost, Drafter, Target
from draftline.serving.split.calls import Calls
from draftline.serving.split.messages import ASSISTANT, DRAFT_MODEL_ALONE, MAIN, Attachment, Order
from draftline.serving.split.semaphore import COUNTER_BYTES, GpuSemaphore
from draftline.serving.split.shared_state import create_buffer

_queueing = threading.Lock()
"""The loop of a draft model that is served alone shares both processes' streams with the main one. If they queued
their work in different orders there, each process would wait for the other."""


class SplitPlacement:
    is_colocated, launch_seconds = False, 0.001

    def __init__(self, settings: Settings, to_target: Calls, to_drafter: Calls, stage: str = MAIN) -> None:
        self._settings, self._to_target, self._to_drafter, self._stage = settings, to_target, to_drafter, stage
        self.buffer_handle = ""
        self.head: ReplaceableHead | None = None

    @classmethod
    def connect(cls, settings: Settings, on_failure: Callable[[Exception], None]) -> "SplitPlacement":
        return cls(settings, Calls("target_model", on_failure), Calls("draft_model", on_failure))

    def load(self, target: LanguageCheckpoint, choice: DrafterChoice, live_vocab: int) -> tuple[Target, Drafter | None]:
        where = (self._to_target, ASSISTANT) if choice.assistant else (self._to_drafter, MAIN)
        drafter = None if choice.kind == "none" else RemoteStage(self, *where, number=1)
        self.head = drafter if choice.head and watched_folder(self._settings) else None
        return RemoteStage(self, self._to_target, self._stage), drafter

    def make_state(self, config: BatchConfig, device: torch.device) -> BatchState:
        """The counters of the two semaphores follow the batch state."""
        buffer, self.buffer_handle = create_buffer(config.nbytes + 2 * COUNTER_BYTES, device)
        return BatchState(config, buffer).clear()

    def rest(self) -> None:
        with _queueing:
            self._to_target.hang_up()
            self._to_drafter.hang_up()

    def of_draft_model(self) -> "SplitPlacement":
        return SplitPlacement(
            draft_model_settings(self._settings), self._to_drafter, self._to_drafter, DRAFT_MODEL_ALONE
        )


class RemoteStage:
    """A target or a drafter in another process. Its methods return once their work is in order on the GPU."""

    def __init__(self, placement: SplitPlacement, calls: Calls, stage: str, number: int = 0) -> None:
        self._placement, self._calls, self._stage, self._number = placement, calls, stage, number
        self._secret = secrets.token_hex(16)
        self._captured: set[tuple[str, RoundSpec]] = set()

    def cache_cost(self) -> CacheCost:
        return CacheCost(*self._ask("cache_cost", None))

    def adaptable_modules(self) -> list[Module]:
        return [Module(*values) for values in self._ask("adaptable_modules", None)]

    def attach(self, state: BatchState, *blocks: int) -> None:
        counters = state.config.nbytes + self._number * COUNTER_BYTES
        self._semaphore = GpuSemaphore(state.buffer[counters:], is_caller=True)
        self._can_queue_ahead = state.config.rounds_per_launch > 1
        config, handle = dataclasses.asdict(state.config), self._placement.buffer_handle
        attachment = Attachment(config, str(state.device), handle, len(state.buffer), counters, blocks)
        self._ask("attach", attachment)

    def forward(self, spec: RoundSpec) -> None:
        self._run("forward", spec)

    def check_exactness(self) -> Exactness:
        return Exactness(*self._ask("check_exactness", None))

    def keep_paths(self, spec: RoundSpec) -> None:
        """The target's process does it before its next pass, which spares the GPU two switches."""

    def propose(self, spec: RoundSpec) -> None:
        self._run("propose", spec)

    def first_stamp(self) -> str:
        return self._ask("first_stamp", None)

    def replace(self, folder: str) -> str | None:
        return self._ask("replace", folder)

    def _ask(self, method: str, argument: Any) -> Any:
        with _queueing:
            return self._calls.ask(Order(self._stage, self._secret, method, argument))

    def _run(self, method: str, spec: RoundSpec) -> None:
        """Only the replay of a graph is posted. Other work can fail, and must do so before the GPU waits for it."""
        order = Order(self._stage, self._secret, method, spec)
        with _queueing:
            self._semaphore.signal()
            if (method, spec) in self._captured:
                self._calls.post(order)
            else:
                self._calls.ask(order)
                if self._can_queue_ahead and spec.is_static:
                    self._captured.add((method, spec))
            self._semaphore.wait()
