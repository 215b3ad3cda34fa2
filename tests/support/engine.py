"""Runs requests on an engine, without a server."""

import queue
from dataclasses import dataclass, field

import numpy as np

from draftline.config import load_settings
from draftline.engine.engine import Engine
from draftline.engine.request import Request
from draftline.prompts.prompt import Prompt


def start_engine(model, draft="none", **settings):
    """On the CPU unless told otherwise. `engine__max_batch_size=4` sets `engine.max_batch_size`."""
    defaults = {"target_device": "cpu", "engine__kv_cache_gib": 0.25, "engine__max_batch_size": 16}
    values = defaults | {"model": str(model), "draft": str(draft)} | settings
    return Engine(load_settings(None, {name.replace("__", "."): value for name, value in values.items()}))


def request(prompt, max_tokens=16, **options):
    """`prompt` is ids or a Prompt. No token ends the answer unless `end_ids` says so."""
    if not isinstance(prompt, Prompt):
        prompt = Prompt(np.array(prompt, dtype=np.int32))
    return Request(prompt, max_tokens, **{"end_ids": ()} | options)


def random_ids(count, seed=0, below=300):
    return np.random.default_rng(seed).integers(1, below, count).tolist()


@dataclass
class Answer:
    updates: list = field(default_factory=list)

    @property
    def ids(self):
        return [token for update in self.updates for token in update.token_ids]

    @property
    def finish_reason(self):
        return self.updates[-1].finish_reason if self.updates else None

    @property
    def usage(self):
        return self.updates[-1].usage

    @property
    def logits(self):
        return np.concatenate([update.generation_logits for update in self.updates])


def run_together(engine, requests):
    """One answer per sequence, in order."""
    mailboxes = [queue.SimpleQueue() for _ in requests]
    for each, mailbox in zip(requests, mailboxes, strict=True):
        engine.submit(each, mailbox.put)
    return [answer for each, box in zip(requests, mailboxes, strict=True) for answer in _gather(each, box)]


def run(engine, prompt, max_tokens=16, **options):
    (answer,) = run_together(engine, [request(prompt, max_tokens, **options)])
    return answer


def _gather(asked, mailbox):
    answers = [Answer() for _ in range(asked.num_sequences)]
    while not all(answer.finish_reason for answer in answers):
        update = mailbox.get(timeout=300)
        if isinstance(update, Exception):
            raise update
        answers[update.sequence_index].updates.append(update)
    return answers
