"""Runs requests on an engine, without a server."""

import gc
import queue
import time
import uuid
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from unittest.mock import patch

import numpy as np
import torch

from draftline.config import load_settings
from draftline.engine.engine import Engine
from draftline.engine.kv_cache.prefix_hashes import PrefixHashes
from draftline.engine.output import Usage
from draftline.engine.request import Request
from draftline.engine.scheduling import scheduler
from draftline.engine.sequence import Sequence
from draftline.prompts.prompt import EmbeddingEdits, Prompt
from draftline.serving.link.client import EngineClient
from draftline.serving.link.server import EngineServer


def start_engine(model, draft="none", **settings):
    """On the CPU unless told otherwise. `engine__max_batch_size=4` sets `engine.max_batch_size`."""
    if torch.cuda.memory_allocated() > 2**31:
        gc.collect()  # A closed engine that a test has patched is a cycle, and keeps its GPU memory until then.
    defaults = {"target_device": "cpu", "engine__kv_cache_gib": 0.25, "engine__max_batch_size": 16}
    defaults["speculation__suffix_draft_tokens"] = 0  # Random models loop, so these would hide the drafter's own.
    values = defaults | {"model": str(model), "draft": str(draft)} | settings
    return Engine(load_settings(None, {name.replace("__", "."): value for name, value in values.items()}))


@contextmanager
def linked(engine):
    """Both ends of a link to the engine."""
    address = f"\0draftline-test-{uuid.uuid4()}"
    with closing(EngineServer(engine, address)) as server, closing(EngineClient(address)) as client:
        yield server, client


def request(prompt, max_tokens=16, **options):
    """`prompt` is ids or a Prompt. No token ends the answer unless `end_ids` says so."""
    if not isinstance(prompt, Prompt):
        prompt = Prompt(np.array(prompt, dtype=np.int32))
    return Request(prompt, max_tokens, **{"end_ids": ()} | options)


def sequence_for(ids, max_tokens, end_ids=(), **options):
    """For the parts that keep books, without an engine. Each is newer than the last."""
    asked = request(ids, max_tokens, **options)
    hashes, usage = PrefixHashes(asked.prompt, b"").of, Usage(arrival_ns=time.monotonic_ns())
    return Sequence(asked, 0, print, max_tokens, frozenset(end_ids), hashes, usage=usage)


def as_on_a_gpu(engine):
    """Makes a CPU's engine pad its rounds, and launch one before it has seen the last."""
    engine.parts.loop.planner.pads, engine.parts.loop.runner.max_in_flight = True, 2
    return engine


def random_ids(count, seed=0, below=300):
    return np.random.default_rng(seed).integers(1, below, count).tolist()


def random_edits(seed, count=200):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randperm(390, generator=generator)[:count].sort().values
    return EmbeddingEdits(ids, torch.randn(count, 64, generator=generator) / 4, (ids % 2).float())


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

    @property
    def log_probs(self):
        return [value for update in self.updates for value in update.log_probs]


def run_together(engine, requests):
    """One answer per sequence, in order."""
    queues = [queue.SimpleQueue() for _ in requests]
    for each, updates in zip(requests, queues, strict=True):
        engine.submit(each, updates.put)
    return [answer for each, updates in zip(requests, queues, strict=True) for answer in _gather(each, updates)]


def run(engine, prompt, max_tokens=16, **options):
    (answer,) = run_together(engine, [request(prompt, max_tokens, **options)])
    return answer


def run_cramped(engine, requests, pool, blocks):
    """As `run_together`, with only so many blocks of the pool, which must force a preemption."""
    held_back, before = pool.take(pool.size - blocks), engine.stats().preemptions
    try:
        with patch.object(scheduler, "_HORIZON", 0):
            answers = run_together(engine, requests)
    finally:
        pool.release(held_back)
    assert engine.stats().preemptions > before
    return answers


def _gather(asked, updates):
    answers = [Answer() for _ in range(asked.num_sequences)]
    while not all(answer.finish_reason for answer in answers):
        update = updates.get(timeout=300)
        if isinstance(update, Exception):
            raise update
        answers[update.sequence_index].updates.append(update)
    return answers
