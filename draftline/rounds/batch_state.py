"""Every tensor that passes between the stages of a round, carved from one buffer."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch

from draftline.compat import former_name
from draftline.kernels import kernels_for
from draftline.kernels.records import PAGE, History, RowIndex, Rows, SamplingState
from draftline.rounds.graphs import Graphs
from draftline.rounds.index import RoundIndex
from draftline.rounds.spec import RoundSpec, size_class
from draftline_ops.tree import DraftTree

SCORED_ROWS = 256
"""Prompt rows per round whose logits can be returned."""
PADDING_LENGTH = -(2**20)
NO_EDIT = 2**62
SLOT_FIELDS = (
    "lengths", "previous_lengths", "rope_shift", "draft_limit", "top_k", "temperature", "top_p",
    "edit_set", "first_position", "given_length", "skipped",
)  # fmt: skip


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
    """How many early layers a prompt may add rows to."""
    max_edit_rows: int
    tree_choices: tuple[tuple[int, ...], ...]
    dtype: str
    cuda_graphs: bool
    rounds_per_launch: int = 1
    """The most rounds that the loop may launch at once."""

    @property
    def overrun(self) -> int:
        """How far past its last token a sequence may write: two launches in flight, then new drafts."""
        return (2 * self.rounds_per_launch + 1) * (self.max_drafts + 1)

    def padded_batch(self, count: int) -> int:
        return min(size_class(count), self.max_batch_size)

    @property
    def capacity(self) -> int:
        return math.ceil((self.max_context + self.overrun) / PAGE) * PAGE

    @cached_property
    def tree(self) -> DraftTree | None:
        return DraftTree.from_choices(self.tree_choices) if self.tree_choices else None

    def tensors(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        batch, width, hidden = self.max_batch_size, self.max_drafts + 1, self.hidden_size
        slots = math.ceil((batch + 1) / 4) * 4  # With one for padding, and so that stacked tensors stay aligned.
        rows, dtype = self.max_batch_tokens + batch * width, getattr(torch, self.dtype)
        return {
            "slot_fields": ((len(SLOT_FIELDS), slots), torch.int32),
            "noise_keys": ((slots,), torch.int64),
            "tokens": ((slots, self.capacity), torch.int32),
            "tables": ((3, slots, self.capacity // PAGE), torch.int32),
            "batch": ((batch,), torch.int32),
            "report": ((batch, 2 + width), torch.int32),
            "paths": ((batch, width), torch.int32),
            "drafter_ids": ((rows,), torch.int32),
            "given_index": ((2, rows), torch.int32),
            "given_positions": ((rows, 3), torch.int32),
            "edit_keys": ((self.max_edit_rows,), torch.int64),
            "edit_keep": ((self.max_edit_rows,), torch.float32),
            "edit_rows": ((self.max_edit_rows, hidden), torch.float32),
            "given_rows": ((rows, hidden), dtype),
            "given_layer_rows": ((rows, self.added_layers, hidden), dtype),
            "features": ((rows, len(self.feature_layers) * hidden), dtype),
            "logits": ((batch * width, self.vocab_size), torch.float32),
            "context_logits": ((SCORED_ROWS, self.vocab_size), torch.float32),
        }

    @property
    def nbytes(self) -> int:
        return sum(_aligned_bytes(*tensor) for tensor in self.tensors().values())


class BatchState:
    """One process's view. In the split placement all three processes map the same buffer."""

    slot_fields: torch.Tensor
    noise_keys: torch.Tensor
    tokens: torch.Tensor
    tables: torch.Tensor
    """Per slot: the target's blocks, the drafter's, and the places of the latter among the former."""
    batch: torch.Tensor
    """The slot of each sequence in the round, then the padding slot."""
    report: torch.Tensor
    """Per sequence: new tokens, drafts offered, then the tokens."""
    paths: torch.Tensor
    """Per decoding sequence: the accepted nodes of its tree."""
    drafter_ids: torch.Tensor
    """For vanilla MTP: the id to pair with each row of `features`."""
    given_index: torch.Tensor
    """Per row, and for the position after it: its entry in the `given_` tensors, or -1."""
    given_positions: torch.Tensor
    given_rows: torch.Tensor
    given_layer_rows: torch.Tensor
    edit_keys: torch.Tensor
    """Ascending: edit set * vocabulary + id."""
    edit_keep: torch.Tensor
    edit_rows: torch.Tensor
    features: torch.Tensor
    logits: torch.Tensor
    context_logits: torch.Tensor
    spec = former_name("config")

    def __init__(self, config: BatchConfig, buffer: torch.Tensor) -> None:
        self.config, self.buffer, self.device = config, buffer, buffer.device
        self.padding_slot = config.max_batch_size
        self.kernels = kernels_for(self.device)
        self.graphs = Graphs(self.device, config.cuda_graphs)
        self._indices: dict[RoundSpec, RoundIndex] = {}
        self._latest_index: RoundIndex | None = None
        start = 0
        for name, (shape, dtype) in config.tensors().items():
            setattr(self, name, buffer[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape))
            start += _aligned_bytes(shape, dtype)
        self.block_table, self.draft_block_table, self.draft_pages = self.tables
        field = dict(zip(SLOT_FIELDS, self.slot_fields, strict=True))
        self.history = History(self.tokens, *(field[name] for name in History._fields[1:]))
        temperature, top_p = field["temperature"].view(torch.float32), field["top_p"].view(torch.float32)
        self.sampling = SamplingState(temperature, field["top_k"], top_p, self.noise_keys)
        self.edit_set = field["edit_set"]
        self.first_position = field["first_position"]
        """Where the sequence's own work starts; what lies before came from the prefix cache."""
        self.given_length = field["given_length"]
        self.skipped = field["skipped"]
        """How many tokens came while the drafter was idle. Its cache closes up over them."""

    def clear(self) -> "BatchState":
        for tensor in (self.slot_fields, self.tables, self.report, self.paths):
            tensor.zero_()
        self.history.lengths.fill_(PADDING_LENGTH)
        self.history.previous_lengths.fill_(PADDING_LENGTH)
        self.batch.fill_(self.padding_slot)
        self.edit_keys.fill_(NO_EDIT)
        return self

    def index(self, spec: RoundSpec) -> RoundIndex:
        if not spec.is_static:
            if self._latest_index is None or self._latest_index.spec != spec:
                self._latest_index = RoundIndex(spec, self.config.tree, self.device)
            return self._latest_index
        if spec not in self._indices:  # Kept for good, since graphs hold the addresses.
            self._indices[spec] = RoundIndex(spec, self.config.tree, self.device)
        return self._indices[spec]

    def locate(
        self, index: RowIndex, before_commit: bool = False, id_shift: int = 0, for_drafter: bool = False
    ) -> Rows:
        """`before_commit` places the rows where they stood before this round's tokens were appended."""
        lengths = self.history.previous_lengths if before_commit else self.history.lengths
        return self.kernels.locate(
            self.history, lengths, self.batch, index, id_shift, self.skipped if for_drafter else None
        )


def _aligned_bytes(shape: tuple[int, ...], dtype: torch.dtype) -> int:
    return math.ceil(math.prod(shape) * dtype.itemsize / 256) * 256
