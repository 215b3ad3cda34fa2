"""The limits of a batch, and the sizes of the batch state's tensors that follow from them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from draftline.kernels.adapters import RANK_STEP
from draftline.kernels.budgets import Shares
from draftline.kernels.records import PAGE
from draftline.kernels.trees import BEAM
from draftline.rounds.packing import RunTable
from draftline.rounds.shapes import budget_rounds, tree_rounds
from draftline.rounds.spec import RoundSpec, prefill_size_class, size_class, token_class
from draftline_ops.tree import DraftTree

SCORED_TOKENS = 256
"""Prompt tokens per round whose logits can be returned."""
LAUNCHES_IN_FLIGHT = 2
"""On a GPU: one runs while the host prepares the next."""
INBOX_WRITES = 2**15
WIDE_BATCH_SIZE = 8
"""The most sequences in a wide round: one with more than `max_drafts`, for suffix drafts."""
PASSAGE_BEHIND, PASSAGE_TOKENS = 16, 144
"""A passage starts so far before the host's place in it, and outlasts the rounds in flight and their drafts."""
SLOT_FIELDS = (
    "lengths", "previous_lengths", "rope_shift", "draft_limit", "top_k", "temperature", "top_p", "min_p",
    "edit_set", "first_position", "given_length", "skipped", "held", "source_row", "mark", "mark_row", "adapter",
)  # fmt: skip
CONTROL_FIELDS = ("flags", "repetition", "presence", "frequency", "top_count", "guide", "ban_count", "ban_width")


@dataclass(frozen=True)
class BatchConfig:
    max_batch_size: int
    max_batch_tokens: int
    max_context: int
    max_drafts: int
    """Of a chain, or the nodes of the tree if those are more."""
    hidden_size: int
    vocab_size: int
    feature_layers: tuple[int, ...]
    added_layers: int
    """How many early layers a prompt may add embeddings to."""
    max_edit_rows: int
    tree_choices: tuple[tuple[int, ...], ...]
    dtype: str
    cuda_graphs: bool
    rounds_per_launch: int = 1
    """The most rounds that the loop may launch at once."""
    snapshots: int = 0
    """Copies of a hybrid's recurrent state that the prefix cache may keep."""
    max_adapters: int = 0
    adapter_modules: int = 0
    adapter_width: int = 0
    """The inputs and outputs of all those modules."""
    adapter_rank_steps: int = 0
    window: int = 0
    """Of the target's sliding layers, if it has any."""
    embedding_scale: float = 1.0
    span_token: int | None = None
    """Given embeddings in a run of this id see each other."""
    suffix_drafts: int = 0
    tree_drafts: int = 0
    """The most nodes of a dynamic tree, without its root."""
    shares_drafts: bool = False
    """Whether rounds may have a budget."""

    @property
    def widest(self) -> int:
        """The most drafts that any round has."""
        return max(self.longest, self.tree_drafts)

    @property
    def longest(self) -> int:
        """The most drafts that follow one another."""
        return max(self.max_drafts, self.suffix_drafts)

    @cached_property
    def shaped_rounds(self) -> list[RoundSpec]:
        budgets = budget_rounds(self.max_drafts, self.max_batch_size) if self.shares_drafts else []
        return tree_rounds(self.max_drafts, self.tree_drafts, self.max_batch_size) + budgets

    @cached_property
    def tree_depth(self) -> int:
        """Of the static tree or the deepest dynamic one, or 0."""
        dynamic = (spec.proposals or 0 for spec in self.shaped_rounds if spec.tree)
        return self.tree.depth if self.tree else max(dynamic, default=0)

    def needs_confidence(self, batch: int) -> bool:
        """Whether a round with a budget may follow one of this size."""
        return any(spec.budget and spec.batch_size <= batch for spec in self.shaped_rounds)

    @cached_property
    def tree_reach(self) -> int:
        """How many places more than a chain the target or the head may write for a dynamic tree."""
        places = max(self.tree_drafts, self.tree_depth * BEAM) if self.tree_drafts else 0
        return max(places - self.max_drafts, 0)

    @property
    def overrun(self) -> int:
        """How far past its last token a sequence may write: the launches in flight, then new drafts."""
        return (LAUNCHES_IN_FLIGHT * self.rounds_per_launch + 1) * (self.max_drafts + 1)

    @property
    def may_overflow(self) -> bool:
        return self.dtype == "float16"

    def padded_batch(self, count: int, has_prefill: bool = False) -> int:
        return min(prefill_size_class(count) if has_prefill else size_class(count), self.max_batch_size)

    @property
    def capacity(self) -> int:
        widening = (LAUNCHES_IN_FLIGHT + 1) * (self.longest - self.max_drafts) + self.tree_reach
        return math.ceil((self.max_context + self.overrun + widening) / PAGE) * PAGE

    @cached_property
    def tree(self) -> DraftTree | None:
        return DraftTree.from_choices(self.tree_choices) if self.tree_choices else None

    def parents(self, spec: RoundSpec) -> Sequence[int]:
        """The draft before each of a round's drafts, or -1."""
        return self.tree.parents if self.tree and spec.tree else range(-1, spec.drafts - 1)

    def tensors(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        batch, width, hidden = self.max_batch_size, self.max_drafts + 1, self.hidden_size
        steps, nodes = self.tree_depth + 1, max((spec.width for spec in self.shaped_rounds if spec.tree), default=1)
        slots = math.ceil((batch + 1) / 4) * 4  # With one for padding, and so that stacked tensors stay aligned.
        rows = max(batch * width, min(batch, WIDE_BATCH_SIZE) * (self.widest + 1))
        # Each run may need one more, for the token after it.
        tokens, dtype = token_class(self.max_batch_tokens + rows) + slots, getattr(torch, self.dtype)
        return {
            "inbox": ((1 + 2 * INBOX_WRITES,), torch.int32),
            "slot_fields": ((len(SLOT_FIELDS), slots), torch.int32),
            "control_fields": ((len(CONTROL_FIELDS), slots), torch.int32),
            "noise_keys": ((slots,), torch.int64),
            "ban_addresses": ((slots,), torch.int64),
            "guide_patience": ((1,), torch.int32),
            "tokens": ((slots, self.capacity), torch.int32),
            "tables": ((3, slots, self.capacity // PAGE), torch.int32),
            "sliding_table": ((slots, self.capacity // PAGE * bool(self.window)), torch.int32),
            "entries": ((1 + len(RunTable._fields), slots), torch.int32),
            "report": ((batch, 3 + 2 * self.widest), torch.int32),
            "paths": ((batch, self.widest + 1), torch.int32),
            "moves": ((3, batch, 2, steps), torch.int32),
            "tree_depths": ((slots, nodes), torch.int32),
            "tree_ancestors": ((slots, nodes, steps), torch.int32),
            "confidence": ((slots, self.max_drafts), torch.float32),
            "shared_tokens": ((len(Shares._fields), math.ceil(batch * width / 4) * 4), torch.int32),
            "passages": ((batch * bool(self.suffix_drafts), 3 + PASSAGE_TOKENS), torch.int32),
            "drafter_ids": ((tokens,), torch.int32),
            "given_index": ((2, tokens), torch.int32),
            "given_positions": ((tokens, 3), torch.int32),
            "given_last_keys": ((tokens * (self.span_token is not None),), torch.int32),
            "edit_keys": ((self.max_edit_rows,), torch.int64),
            "edit_keep": ((self.max_edit_rows,), torch.float32),
            "edit_rows": ((self.max_edit_rows, hidden), torch.float32),
            "given_rows": ((tokens, hidden), dtype),
            "given_layer_rows": ((tokens, self.added_layers, hidden), dtype),
            "features": ((tokens, len(self.feature_layers) * hidden), dtype),
            "logits": ((rows, self.vocab_size), torch.float32),
            "context_logits": ((SCORED_TOKENS, self.vocab_size), torch.float32),
            "adapter_places": ((1 + self.max_adapters, self.adapter_modules, 2), torch.int32),
            "adapter_weights": ((self.max_adapters, self.adapter_rank_steps * RANK_STEP * self.adapter_width), dtype),
        }

    @property
    def nbytes(self) -> int:
        return sum(aligned_bytes(*tensor) for tensor in self.tensors().values())


def aligned_bytes(shape: tuple[int, ...], dtype: torch.dtype) -> int:
    return math.ceil(math.prod(shape) * dtype.itemsize / 256) * 256
