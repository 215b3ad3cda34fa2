"""Packs the stored answers into batches, and chooses the draft vocabulary."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from draftline.errors import SetupError
from draftline.training.data.shards import NO_PREFIX, Answer, Shards

_TOKENS_PER_ANSWER_TOKEN = 3
"""Bounds a batch whose prompts are long."""
_HELD_OUT_TOKENS = 50_000
"""Of each kind; more would only slow the reports."""


class Pack(NamedTuple):
    shard: str
    entries: np.ndarray

    @property
    def num_tokens(self) -> int:
        return int(self.entries["length"].sum())

    @property
    def answer_tokens(self) -> int:
        return self.num_tokens - int(self.entries["prompt_length"].sum())


class Corpus:
    """Holds a few numbers for each answer; the ids stay on disk."""

    def __init__(self, folder: Path, batch_tokens: int, shortest_prompt: int, seed: int) -> None:
        self._shards, self._batch_tokens = Shards(folder), batch_tokens
        self.training: list[Pack] = []
        self.held_out: dict[str, list[Pack]] = {}
        random = np.random.default_rng(seed)
        for name in self._shards.names():
            table = random.permutation(self._shards.table(name))
            table = table[(table["length"] > table["prompt_length"] + 1) & (table["prompt_length"] >= shortest_prompt)]
            self.training += self._packs(name, table[~table["is_held_out"]])
            for kind, is_kind in (("text", table["scene"] == NO_PREFIX), ("images", table["scene"] != NO_PREFIX)):
                for pack in self._packs(name, table[table["is_held_out"] & is_kind]):
                    packs = self.held_out.setdefault(kind, [])
                    if sum(earlier.answer_tokens for earlier in packs) < _HELD_OUT_TOKENS:
                        packs.append(pack)
        if not self.training:
            raise SetupError(f"{folder} holds no answers of two tokens or more to train on; raise --answers")

    @property
    def packs(self) -> list[Pack]:
        return [*self.training, *(pack for packs in self.held_out.values() for pack in packs)]

    def read(self, pack: Pack) -> list[Answer]:
        return self._shards.read(*pack)

    def commonest_tokens(
        self, count: int, live_vocab: int, end_ids: tuple[int, ...], known: Sequence[int]
    ) -> np.ndarray:
        """Ascending. Prompts count a little, since answers quote them. Ties go to the `known` ids, which the head
        drafted before, and then to low ids, which BPE merged first."""
        scores = 1e-3 * np.isin(np.arange(live_vocab), known)
        for pack in self.training:
            answers = self.read(pack)
            answered = np.concatenate([answer.ids[answer.prompt_length :] for answer in answers])
            seen = np.concatenate([answer.ids for answer in answers])
            # The root keeps one answer that dwells on a rare word from outvoting many that use a common one.
            np.add.at(scores, *_root_counts(answered))
            np.add.at(scores, np.unique(seen[(seen >= 0) & (seen < live_vocab)]), 0.3)
        scores[[token for token in end_ids if token < live_vocab]] = np.inf
        return np.sort(np.argsort(-scores, kind="stable")[:count])

    def _packs(self, shard: str, entries: np.ndarray) -> Iterator[Pack]:
        """Of about equal size, so that no step learns from a remnant."""
        if not len(entries):
            return
        whole, ends = Pack(shard, entries), np.cumsum(entries["length"])
        count = max(whole.answer_tokens, whole.num_tokens / _TOKENS_PER_ANSWER_TOKEN) / self._batch_tokens
        cuts = np.searchsorted(ends, np.linspace(0, ends[-1], int(np.ceil(count)) + 1)[1:-1])
        yield from (Pack(shard, part) for part in np.split(entries, cuts) if len(part))


def _root_counts(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    distinct, counts = np.unique(ids, return_counts=True)
    return distinct, np.sqrt(counts)
