"""The sizes and stages of a round. Rounds with equal specs launch the same kernels, and so share a CUDA graph."""

from typing import NamedTuple


def size_class(count: int) -> int:
    """1, 2, 3, 4, 6, 8, 12, 16, 24, 32 and so on: the batch sizes of decode rounds' graphs."""
    power = 1 << (count - 1).bit_length()
    return power * 3 // 4 if power >= 4 and count <= power * 3 // 4 else power


def prefill_size_class(count: int) -> int:
    """32, 128, 512 and so on. Padding a prefill round's batch costs only logits, so few classes will do."""
    size = 32
    while size < count:
        size *= 4
    return size


def token_class(count: int) -> int:
    """16, 32, 64, then multiples of 128, which the matrix tiles would fill anyway; past 2,048, eight to a doubling."""
    power = max(1 << (count - 1).bit_length(), 16)
    step = max(min(power, 128), power // 16)
    return -(-count // step) * step


class RoundSpec(NamedTuple):
    """Each sequence in the round is an entry: a run of tokens, and `width` rows of logits. Prefills come first."""

    batch_size: int
    """Entries, counting padding."""
    packed_tokens: int = 0
    """The tokens of a round with prefills, counting padding. Its runs' lengths are in the batch state."""
    drafts: int = 0
    """Verified for each decoding sequence."""
    proposals: int | None = None
    """Drafted for the next round. 0 only keeps the drafter's cache current; None leaves it idle."""
    tree: bool = False
    controlled: bool = False
    """Whether the kernels for logits processors, guides and log-probabilities run. They leave other requests alone."""
    sampled: bool = False
    """The same, for sampling noise."""
    strict: bool = False
    """Whether the drafts are a client's, which relaxed acceptance and the windows leave alone."""
    scored: tuple[int, int] | None = None
    """The range of tokens that all need logits."""
    unfinished: int = 0
    """Leading entries whose prefill goes on, and which a drafter may skip. A graph cannot, so there it is 0."""
    adapted: bool = False
    """Whether the target runs the kernels for LoRA adapters. They leave other requests alone."""
    budget: int = 0
    """If not 0, the tokens of a decode round whose sequences share them, and verify `drafts` at most."""

    @property
    def is_static(self) -> bool:
        """Whether it recurs, and so is worth a CUDA graph."""
        return self.scored is None

    @property
    def is_shaped(self) -> bool:
        """Whether it has dynamic trees or a budget. A static tree proposes as many drafts as it verifies."""
        return self.budget > 0 or (self.tree and self.proposals != self.drafts)

    @property
    def has_prefill(self) -> bool:
        return self.packed_tokens > 0

    @property
    def given(self) -> bool:
        """Whether tokens may come as embeddings. A client's drafts are verified with the prompt's last token."""
        return self.has_prefill or self.strict

    @property
    def width(self) -> int:
        return self.drafts + 1

    @property
    def num_logits(self) -> int:
        return self.batch_size * self.width

    @property
    def num_tokens(self) -> int:
        return self.packed_tokens or self.budget or self.num_logits
