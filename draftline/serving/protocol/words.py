"""Stop words, bad words and biases, within the limits."""

from collections.abc import Collection, Iterable, Sized
from itertools import pairwise

from draftline.config.limits import Limits
from draftline.errors import InvalidRequest
from draftline.prompts.text.tokenizer import ChatTokenizer
from draftline.serving.protocol.entries import Row

Runs = tuple[tuple[int, ...], ...]


class WordReader:
    def __init__(self, tokenizer: ChatTokenizer, limits: Limits) -> None:
        self._tokenizer = tokenizer
        self._limits = limits

    def words(self, row: Row, name: str) -> list[str]:
        """Empty strings pad a batch, and are skipped."""
        words = [word for word in row.texts(name) if word]
        self._check(words, name)
        return words

    def runs_of_words(self, row: Row, name: str) -> Runs:
        return tuple(run for word in self.words(row, name) for run in self._tokenizer.word_ids(word))

    def runs_of_word_list(self, row: Row, name: str) -> Runs:
        if name not in row:
            return ()
        ids, offsets = row[name].tolist()
        ends = [0, *(end for end in offsets if end != -1)]
        if any(start > end for start, end in pairwise([*ends, len(ids)])):
            raise InvalidRequest(f"{name} must have rising end offsets up to {len(ids)}, got {ends[1:21]}")
        runs = tuple(tuple(ids[start:end]) for start, end in pairwise(ends) if end > start)
        self._check(runs, name)
        return runs

    def word_bias(self, row: Row, words_name: str, weights_name: str) -> Iterable[tuple[int, float]]:
        words = row.texts(words_name)
        self._check(words, words_name)
        for word, weight in zip(words, weights_for(row, words_name, weights_name), strict=True):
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


def weights_for(row: Row, items_name: str, weights_name: str) -> list[float]:
    count, weights = len(row.get(items_name, ())), row[weights_name].tolist() if weights_name in row else []
    if len(weights) != count:
        raise InvalidRequest(
            f"{weights_name} must have one weight for each of the {count} {items_name}, got {len(weights)}"
        )
    return weights
