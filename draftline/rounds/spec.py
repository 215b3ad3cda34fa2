"""All that the host says about a round."""

from typing import NamedTuple


def size_class(count: int) -> int:
    """1, 2, 3, 4, 6, 8, 12, 16, 24, 32 and so on: graphs are captured for these batch sizes alone."""
    power = 1 << (count - 1).bit_length()
    return power * 3 // 4 if power >= 4 and count <= power * 3 // 4 else power


class Chunk(NamedTuple):
    length: int
    remaining: int
    """Prompt rows after this chunk."""


class RoundSpec(NamedTuple):
    """Sequences come in order: unfinished prompts, prompts that end here, then those decoding."""

    chunks: tuple[Chunk, ...] = ()
    decoding: int = 0
    """Counting padding."""
    drafts: int = 0
    """Verified for each decoding sequence."""
    proposals: int | None = None
    """Drafted for the next round. 0 only keeps the drafter's cache current; None leaves it idle."""
    tree: bool = False
    sampled: bool = False
    edited: bool = False
    given: bool = False
    """Whether any row comes as an embedding."""
    positioned: bool = False
    """Whether any row comes with its own RoPE positions."""
    added_layers: int = 0
    scored: int | None = None
    """The chunk whose every row needs logits."""
    strict: bool = False
    """Whether the drafts are a client's, which relaxed acceptance and the windows leave alone."""

    @property
    def is_static(self) -> bool:
        """Whether it recurs, and so is worth a CUDA graph of its own."""
        return not (self.chunks or self.given)

    @property
    def width(self) -> int:
        return self.drafts + 1

    @property
    def batch_size(self) -> int:
        return len(self.chunks) + self.decoding

    @property
    def unfinished(self) -> int:
        return sum(chunk.remaining > 0 for chunk in self.chunks)

    @property
    def num_prefill_tokens(self) -> int:
        return sum(chunk.length for chunk in self.chunks)

    @property
    def num_tokens(self) -> int:
        return self.num_prefill_tokens + self.decoding * self.width

    @property
    def logit_rows(self) -> int:
        return len(self.chunks) + self.decoding * self.width

    def logits_of(self, sequence: int) -> slice:
        contexts = len(self.chunks)
        if sequence < contexts:
            return slice(sequence, sequence + 1)
        start = contexts + (sequence - contexts) * self.width
        return slice(start, start + self.width)
