"""The far side of the split placement, inside `target_model` and `draft_model`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from draftline.config import Settings
from draftline.devices import dtype_on, target_device, use_device
from draftline.drafters.assistant import AssistantDrafter
from draftline.drafters.choice import choose_drafter
from draftline.drafters.heads.head_files import stamp_of, watched_folder
from draftline.drafters.heads.live_head import LiveHead
from draftline.drafters.loading import load_drafter
from draftline.errors import InvalidRequest
from draftline.models.language import LanguageCheckpoint
from draftline.models.loading import load_decoder
from draftline.prompts.text.tokenizer import ChatTokenizer
from draftline.rounds.batch_state import BatchState
from draftline.rounds.spec import RoundSpec
from draftline.rounds.target import TargetModel
from draftline.serving.split.messages import (
    ASSISTANT,
    DRAFT_MODEL_ALONE,
    LISTENING,
    MAIN,
    Attachment,
    Order,
    config_from,
    pack,
    spec_from,
    unpack,
)
from draftline.serving.split.semaphore import GpuSemaphore
from draftline.serving.split.shared_state import open_buffer

_NOT_PUBLIC = "control is the orchestrator's own protocol; send requests to `orchestrator`"


@dataclass
class _Link:
    secret: str
    state: BatchState
    semaphore: GpuSemaphore
    unkept: RoundSpec | None = None
    """The target's latest pass, if it had trees."""


class WorkerHost:
    def __init__(self, settings: Settings, role: Literal["target", "draft"]) -> None:
        device = target_device(settings)
        use_device(device)
        language = LanguageCheckpoint.as_target(settings)
        live_vocab = ChatTokenizer(settings).size
        self._links: dict[str, _Link] = {}
        self._stages: dict[str, Any] = {}
        head_stamp = stamp_of(watched_folder(settings))
        choice, hook = choose_drafter(settings, language), settings.embeddings.hook
        if role == "target":
            decoder = load_decoder(language, live_vocab, device, dtype_on(device, settings))
            target = self._stages[MAIN] = TargetModel(decoder, hook)
            if choice.assistant:
                self._stages[ASSISTANT] = AssistantDrafter(choice.assistant, target, live_vocab, hook)
            return
        drafter, draft_decoder = load_drafter(settings, choice, language, live_vocab, None)
        if drafter:
            self._stages[MAIN] = drafter
        if drafter and choice.head and head_stamp:
            self._head = LiveHead(drafter, head_stamp, settings, language, live_vocab, None)
        if draft_decoder:
            self._stages[DRAFT_MODEL_ALONE] = TargetModel(draft_decoder, None)

    def handle(self, control: np.ndarray) -> np.ndarray:
        try:
            order = Order(*unpack(control))
            stage, link = self._stages[order.stage], self._links.get(order.stage)
        except (ValueError, TypeError, KeyError) as error:
            raise InvalidRequest(_NOT_PUBLIC) from error
        if link is None and order.method in ("cache_cost", "adaptable_modules"):
            return pack(getattr(stage, order.method)())
        if link is None and order.method == "attach":
            self._attach(order.stage, order.secret, Attachment(*order.argument))
        # Triton lets any client call any model, and a stray round would corrupt every answer in the batch.
        elif link is None or order.secret != link.secret:
            raise InvalidRequest(_NOT_PUBLIC)
        elif order.method == "check_exactness":
            use_device(link.state.device)
            return pack(stage.check_exactness())
        elif order.method == "first_stamp":
            return pack(self._head.first_stamp())
        elif order.method == "replace":
            use_device(link.state.device)
            return pack(self._head.replace(order.argument))
        elif order.method == "listen":
            self._listen(*map(Path, order.argument))
        else:
            self._run(order)
        return pack(None)

    def _listen(self, orders: Path, replies: Path) -> None:
        """Until an empty line, or the orchestrator's death."""
        with orders.open("rb") as lines:
            replies.write_bytes(LISTENING)
            while line := lines.readline().strip():
                self._run(Order(*json.loads(line)))

    def _run(self, order: Order) -> None:
        stage, link, spec = self._stages[order.stage], self._links[order.stage], spec_from(order.argument)
        use_device(link.state.device)
        link.semaphore.wait()
        if order.method == "propose":
            stage.propose(spec)
            link.state.report_drafts(spec)
        else:
            if link.unkept:
                stage.keep_paths(link.unkept)
            stage.forward(spec)
            link.unkept = spec if spec.tree else None
        link.semaphore.signal()

    def _attach(self, name: str, secret: str, given: Attachment) -> None:
        device = torch.device(given.device)
        use_device(device)
        buffer = open_buffer(given.buffer_handle, given.buffer_bytes, device)
        state = BatchState(config_from(given.config), buffer)
        self._stages[name].attach(state, *given.blocks)
        self._links[name] = _Link(secret, state, GpuSemaphore(buffer[given.counters_offset :], is_caller=False))
