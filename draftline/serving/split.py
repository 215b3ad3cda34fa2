"""The split placement: the loop reaches `target_model` and `draft_model` by BLS, one call each a round."""

import dataclasses
import secrets
from typing import Any

import torch

from draftline.config import Settings
from draftline.drafters.choice import DrafterChoice
from draftline.models.language import LanguageCheckpoint
from draftline.rounds.board import Board, BoardSpec
from draftline.rounds.shape import Shape
from draftline.rounds.stages import CacheCost, Drafter, Target
from draftline.serving import bls
from draftline.serving.shared_board import Baton, create_buffer
from draftline.serving.worker_messages import DRAFT_MODEL_ALONE, MAIN, pack, unpack


class SplitPlacement:
    is_colocated = False

    def __init__(self, settings: Settings, target_model: str = "target_model", stage: str = MAIN) -> None:
        self._settings, self._target_model, self._stage = settings, target_model, stage
        self.buffer_handle = ""

    def load(self, target: LanguageCheckpoint, choice: DrafterChoice, live_vocab: int) -> tuple[Target, Drafter | None]:
        drafter = None if choice.kind == "none" else RemoteStage(self, "draft_model", MAIN)
        return RemoteStage(self, self._target_model, self._stage), drafter

    def make_board(self, spec: BoardSpec, device: torch.device) -> Board:
        buffer, self.buffer_handle = create_buffer(spec.nbytes, device)
        return Board(spec, buffer).clear()

    def of_draft_model(self) -> "SplitPlacement":
        return SplitPlacement(self._settings, "draft_model", DRAFT_MODEL_ALONE)


class RemoteStage:
    """A target or a drafter in another process. A call returns once its work is queued there."""

    def __init__(self, placement: SplitPlacement, model: str, stage: str) -> None:
        self._placement, self._model, self._stage = placement, model, stage
        self._secret = secrets.token_hex(16)

    def cache_cost(self) -> CacheCost:
        return CacheCost(*self._call("cache_cost", None))

    def attach(self, board: Board, blocks: int) -> None:
        self._baton = Baton(board.device)
        details = (
            dataclasses.asdict(board.spec),
            str(board.device),
            self._placement.buffer_handle,
            self._baton.handle,
            blocks,
        )
        self._baton.pair_with(self._call("attach", details))

    def forward(self, shape: Shape) -> None:
        self._run("forward", shape)

    def keep_paths(self, shape: Shape) -> None:
        self._run("keep_paths", shape)

    def propose(self, shape: Shape) -> None:
        self._run("propose", shape)

    def _run(self, method: str, shape: Shape) -> None:
        self._baton.hand_over()
        self._call(method, shape)
        self._baton.take()

    def _call(self, method: str, argument: Any) -> Any:
        control = pack([self._stage, self._secret, method, argument])
        return unpack(bls.call(self._model, {"control": control}, ["reply"])["reply"])
