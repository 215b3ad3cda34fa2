"""Holds a head's drafts against its plain forward pass. Equal answers would prove nothing about a drafter."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch

from draftline.engine.request import Sampling
from draftline.kernels.noise import gumbel, noise_key
from draftline.prompts.prompt import Prompt
from tests.support.engine import random_ids, run, start_engine

DRAFTS = 3
# Hot enough that a random head is right about half the time, and cool enough that its logits matter.
TEMPERATURE = 4.0


@contextmanager
def watch_drafts(engine, count):
    """Yields a list that gets the text's length and the drafts after every round of a lone request."""
    drafter, state, rounds = engine.parts.drafter, engine.parts.state, []

    def propose(spec, original=drafter.propose):
        original(spec)
        if (slot := state.batch[0]) != state.padding_slot:
            length = int(state.history.lengths[slot])
            rounds.append((length, state.tokens[slot, length : length + count].tolist()))

    with mock.patch.object(drafter, "propose", propose):
        yield rounds


def with_noise(logits, position, temperature=TEMPERATURE):
    """As a request with seed 0 sees them."""
    noise = gumbel(torch.tensor([noise_key(0, 0)]), torch.tensor([position]), torch.arange(len(logits)))[0]
    return logits / temperature + noise


def chooser(temperature):
    return lambda logits, position: int((with_noise(logits, position, temperature) if temperature else logits).argmax())


class Recorded:
    """One seeded answer, with the text's length and the drafts after every round."""

    def __init__(
        self, head, tmp_path, device, prompt_length, as_rows=False, drafts=DRAFTS, prompt=None, tokens=60, **settings
    ):
        """A `prompt` of rows replaces the random one."""
        draft = head.save(tmp_path / "target", tmp_path / "head")
        ids = random_ids(prompt_length)
        torch.manual_seed(0)
        rows = torch.randn(prompt_length, 64) / 4 if as_rows else head.embed(ids)
        if prompt:
            rows = prompt.rows
        else:
            prompt = Prompt(np.full(prompt_length, -1, dtype=np.int32), rows) if as_rows else ids
        self.head = head
        settings |= {"target_device": device, "dtype": "float32", "engine__cuda_graphs": False}
        with start_engine(tmp_path / "target", draft, **settings) as engine:
            for stage in (engine.parts.target, engine.parts.drafter):
                if hasattr(stage, "cache"):
                    stage.cache.entries.fill_(float("nan"))
            with watch_drafts(engine, drafts) as rounds:
                answer = run(engine, prompt, tokens, sampling=Sampling(TEMPERATURE), num_draft_tokens=DRAFTS)
        self.embedded = torch.cat([rows, head.embed(answer.ids)])
        self.hidden = head.features(self.embedded)
        self.rounds = [(length, drafts) for length, drafts in rounds if length <= len(self.embedded)]
        self.steps = set(np.diff([length for length, _ in self.rounds]).tolist())

    def ranked(self, logits, position):
        return with_noise(logits, position).topk(3).indices.tolist()

    def after(self, length, path):
        """The reused module's best tokens after the text's first `length` tokens and then `path`."""
        embedded, hidden = self.embedded[1:length], self.hidden[: length - 1]
        for token in path:
            carried, _ = self.head.step(0, embedded, hidden)
            embedded, hidden = torch.cat([embedded, self.head.embed([token])]), torch.cat([hidden, carried[None]])
        return self.ranked(self.head.step(0, embedded, hidden)[1], length + len(path))

    def check_chains(self):
        assert min(self.steps) == 1 < max(self.steps)
        for length, drafts in self.rounds:
            assert drafts == [self.after(length, drafts[:step])[0] for step in range(DRAFTS)]

    def check_trees(self, tree):
        assert {1, 2, 3} <= self.steps
        for length, drafts in self.rounds[:12]:
            token_at = dict(zip(tree.choices, drafts, strict=True))
            for choice, token in token_at.items():
                path = [token_at[choice[:depth]] for depth in range(1, len(choice))]
                assert token == self.after(length, path)[choice[-1]]
