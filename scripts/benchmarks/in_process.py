"""Asks an engine in this process, with no server."""

from queue import SimpleQueue
from typing import Any

import numpy as np

from draftline.engine.engine import Engine
from draftline.engine.output import Update
from draftline.engine.request import Request
from draftline.prompts.prompt import Prompt


def answer_all(engine: Engine, prompts: list[list[int]], length: int, **options: Any) -> list[list[Update]]:
    """Each prompt's updates. They run together, greedily, and past any end token."""
    mailboxes: list[SimpleQueue[Update | Exception]] = [SimpleQueue() for _ in prompts]
    for ids, mailbox in zip(prompts, mailboxes, strict=True):
        prompt = Prompt(np.array(ids, np.int32))
        engine.submit(Request(prompt, length, end_ids=(), **options), mailbox.put)
    return [_updates(mailbox) for mailbox in mailboxes]


def _updates(mailbox: SimpleQueue[Update | Exception]) -> list[Update]:
    updates = []
    while not isinstance(update := mailbox.get(), Exception):
        updates.append(update)
        if update.finish_reason:
            return updates
    raise update
