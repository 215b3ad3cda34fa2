"""Stop words, bad words and biases, within the limits."""

from collections.abc import Collection, Iterable, Sized
from itertools import pairwise

from draftline.config.limits import Limits
from draftline.errors import InvalidRequest
from draftline.prompts.text.tokenizer import ChatTokenizer
from draftline.serving.protocol.entries import Entry

Runs = tuple[tuple[int, ...], ...]


class WordReader:
    def __init__(self, tokenizer: ChatTokenizer, limits: Limits) -> None:
        self._tokenizer = tokenizer
        self._limits = limits

    def words(self, entry: Entry, name: str) -> list[str]:
        """Empty strings pad a batch, and are skipped."""
        if name not in entry:
            return []
        words = [word for word in entry.texts(name) if word]
        self._check(words, name)
        return words

    def runs_of_words(self, entry: Entry, name: str) -> Runs:
        return tuple(run for word in self.words(entry, name) for run in self._tokenizer.word_ids(word))

    def runs_of_word_list(self, entry: Entry, name: str) -> Runs:
        if name not in entry:
            return ()
        ids, offsets = entry[name].tolist()
        ends = [0, *(end for end in offsets if end != -1)]
        if any(start > end for start, end in pairwise([*ends, len(ids)])):
            raise InvalidRequest(f"{name} must have rising end offsets up to {len(ids)}, got {ends[1:21]}")
        runs = tuple(tuple(ids[start:end]) for start, end in pairwise(ends) if end > start)
        self._check(runs, name)
        return runs

    def word_bias(self, entry: Entry, words_name: str, weights_name: str) -> Iterable[tuple[int, float]]:
        words = entry.texts(words_name)
        self._check(words, words_name)
        for word, weight in zip(words, weights_for(entry, words_name, weights_name), strict=True):
            for id_ in self._tokenizer.encode(word, add_special_tokens=False):
                yield id_, weight

    def _check(self, words: Collection[Sized], name: str) -> None:
        limits = self._limits
        if len(words) > limits.max_words:
            raise InvalidRequest(f"{name} has {len(words)} words, above limits.max_words ({limits.max_words})")
        if (longest := max(map(len, words), default=0)) > limits.max_word_length:
            raise InvalidRequest(
                f"{name} has a word of length {longest}, above limits.max_word_length ({limits.max_word_length})"
            )


def weights_for(entry: Entry, items_name: str, weights_name: str) -> list[float]:
    count, weights = len(entry.get(items_name, ())), entry.numbers(weights_name)
    if len(weights) != count:
        raise InvalidRequest(
            f"{weights_name} must have one weight for each of the {count} {items_name}, got {len(weights)}"
        )
    return weights
