"""Every tensor that passes between the stages of a round, carved from one buffer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from draftline.compat import former_name
from draftline.kernels import kernels_for
from draftline.kernels.adapters import RANK_STEP, Adapters, group_rows
from draftline.kernels.budgets import Shares
from draftline.kernels.records import PAGE, History, Nodes, Recurrence, RowIndex, Rows, SamplingState
from draftline.kernels.trees import BEAM
from draftline.rounds.graphs import Graphs
from draftline.rounds.index import RoundIndex, nodes_of
from draftline.rounds.packing import Packing, RunTable, SharedPacking
from draftline.rounds.shapes import budget_rounds, tree_rounds
from draftline.rounds.spec import RoundSpec, prefill_size_class, size_class, token_class
from draftline.rounds.stream import Stream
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
PADDING_LENGTH = -(2**20)
NO_EDIT = 2**62
OVERFLOWED = -1
"""Stands in the report for a token whose logits were not finite."""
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
        return sum(_aligned_bytes(*tensor) for tensor in self.tensors().values())


class BatchState:
    """One process's view. In the split placement all three processes map the same buffer."""

    inbox: torch.Tensor
    """The host's writes for the next round, which the target's pass applies first."""
    slot_fields: torch.Tensor
    control_fields: torch.Tensor
    noise_keys: torch.Tensor
    ban_addresses: torch.Tensor
    guide_patience: torch.Tensor
    tokens: torch.Tensor
    tables: torch.Tensor
    """Per slot: the target's blocks, the drafter's, and the places of the latter among the former."""
    sliding_table: torch.Tensor
    """The blocks of the target's sliding layers. Those that the window has passed are stale."""
    entries: torch.Tensor
    """`batch`, then `run_table`."""
    report: torch.Tensor
    """The output record. Per entry: how many new tokens, how many drafts were offered (-1 if nothing was appended),
    the tokens, then, if the round was controlled, the next drafts. After the longest path of a dynamic tree stands
    how many of the tokens were drafts of its chain."""
    paths: torch.Tensor
    """Per entry: the accepted nodes of its tree."""
    moves: torch.Tensor
    """As in `Verdicts`."""
    tree_depths: torch.Tensor
    tree_ancestors: torch.Tensor
    """Per slot: the shape of its latest dynamic tree. That begins with a chain, and so fits a chain's drafts too."""
    confidence: torch.Tensor
    """Per slot: the drafter's log-probability of each draft, where rounds may have a budget."""
    shared_tokens: torch.Tensor
    """Room for `Shares`."""
    passages: torch.Tensor
    """Per entry, for suffix drafts: the shortest match that counts, the sequence's length as the host knows it, and
    the text that it is repeating."""
    drafter_ids: torch.Tensor
    """For vanilla MTP: the id to pair with each decoding token's `features`."""
    given_index: torch.Tensor
    """Per token, and for the position after it: its place in the `given_` tensors, or -1. That place is the
    token's number plus its entry's."""
    given_positions: torch.Tensor
    given_last_keys: torch.Tensor
    given_rows: torch.Tensor
    given_layer_rows: torch.Tensor
    edit_keys: torch.Tensor
    """Ascending: edit set * vocabulary + id."""
    edit_keep: torch.Tensor
    edit_rows: torch.Tensor
    features: torch.Tensor
    logits: torch.Tensor
    context_logits: torch.Tensor
    adapter_places: torch.Tensor
    """By the adapter's number, as in `Adapters`. Number 0 is none, and has no weights."""
    adapter_weights: torch.Tensor
    spec = former_name("config")

    def __init__(self, config: BatchConfig, buffer: torch.Tensor) -> None:
        self.config, self.buffer, self.device = config, buffer, buffer.device
        self.padding_slot = config.max_batch_size
        self.kernels = kernels_for(self.device)
        self.graphs, self.stream = Graphs(self.device, config.cuda_graphs), Stream(self.device)
        self._indices: dict[tuple[int, int, bool], RoundIndex] = {}
        start = 0
        for name, (shape, dtype) in config.tensors().items():
            setattr(self, name, buffer[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape))
            start += _aligned_bytes(shape, dtype)
        self.block_table, self.draft_block_table, self.draft_pages = self.tables
        self.batch = self.entries[0]
        """The slot of each entry that gets tokens in this round. The others, such as a prefill that goes on, have
        the padding slot."""
        self.run_table = RunTable(*self.entries[1:])
        field = dict(zip(SLOT_FIELDS, self.slot_fields, strict=True))
        self.history = History(self.tokens, *(field[name] for name in History._fields[1:]))
        temperature, top_p, min_p = (field[name].view(torch.float32) for name in ("temperature", "top_p", "min_p"))
        self.sampling = SamplingState(temperature, field["top_k"], top_p, min_p, self.noise_keys)
        self.edit_set = field["edit_set"]
        self.first_position = field["first_position"]
        """Where the sequence's own work starts; what lies before came from the prefix cache."""
        self.given_length = field["given_length"]
        self.skipped = field["skipped"]
        """How many tokens came while the drafter was idle. Its cache closes up over them."""
        self.recurrence = Recurrence(field["held"], field["lengths"], field["mark"], field["mark_row"])
        self.source_row = field["source_row"]
        """The snapshot that a newcomer's recurrent state starts from, or 0."""
        self.trees = Nodes(self.tree_depths.flatten(), self.tree_ancestors.flatten(0, 1), self.tree_depths.shape[1])
        self._adapter_numbers = field["adapter"]

    def clear(self) -> "BatchState":
        for tensor in (self.inbox, self.slot_fields, self.control_fields, self.tables, self.entries, self.report):
            tensor.zero_()
        for lengths in (self.history.lengths, self.history.previous_lengths, self.run_table.offsets):
            lengths.fill_(PADDING_LENGTH)
        self.batch.fill_(self.padding_slot)
        self.run_table.slots.fill_(self.padding_slot)
        self.paths.zero_()
        self.confidence.zero_()
        if self.config.tree_drafts:
            depth = self.config.tree_depth
            tree = nodes_of([*range(-1, depth - 1), *[-1] * (self.trees.per_slot - 1 - depth)], self.device)
            self.tree_depths[:], self.tree_ancestors[:] = tree.depths, tree.ancestors
        self.passages.fill_(-1)
        self.sliding_table.zero_()
        self.adapter_places.zero_()
        self.given_index.fill_(-1)
        self.edit_keys.fill_(NO_EDIT)
        return self

    def empty_inbox(self) -> None:
        self.kernels.scatter_words(self.inbox, self.buffer.view(torch.int32))

    def report_drafts(self, spec: RoundSpec) -> None:
        """Completes the report after the drafter has run, for the guides."""
        if spec.controlled and spec.proposals:
            self.graphs.run("report drafts", RoundSpec(spec.batch_size), self._report_drafts)

    def _report_drafts(self, spec: RoundSpec) -> None:
        self.kernels.report_drafts(self.history, self.batch[: spec.batch_size], self.report)

    def index(self, spec: RoundSpec) -> RoundIndex:
        key = spec.batch_size, spec.drafts, spec.tree
        if key not in self._indices:  # Kept for good, since graphs hold the addresses.
            trees = self.trees if spec.tree and self.config.tree_drafts else None
            self._indices[key] = RoundIndex(self.batch[: spec.batch_size], self.config.parents(spec), trees)
        return self._indices[key]

    def packing(self, spec: RoundSpec, after_commit: bool = False) -> Packing:
        """With `after_commit`, a decoding sequence that got no token counts as padding."""
        index, count = self.index(spec), spec.batch_size
        table, batch = RunTable(*(part[: count + 1] for part in self.run_table)), self.batch[: count + 1]
        if spec.budget:
            return SharedPacking(spec, table._replace(slots=batch) if after_commit else table, self.shares(spec))
        if spec.has_prefill:
            slots = torch.where(table.is_decoding > 0, batch, table.slots) if after_commit else table.slots
            return Packing(spec, table._replace(slots=slots), index.nodes)

        def decoding() -> Packing:
            ones = index.constant("ones", lambda: [1] * count + [0])
            slots = batch if after_commit else table.slots
            return Packing(spec, RunTable(slots, ones * spec.width, -ones, ones), index.nodes)

        return index.once(("packing", after_commit), decoding)

    def shares(self, spec: RoundSpec) -> Shares:
        starts, entries, offsets, logit_tokens = self.shared_tokens
        by_row = logit_tokens[: spec.num_logits].view(spec.batch_size, spec.width)
        return Shares(starts[: spec.batch_size + 1], entries[: spec.budget], offsets[: spec.budget], by_row)

    def adapters(self, rows: Rows) -> Adapters:
        numbers, weights = self._adapter_numbers[rows.slots], self.adapter_weights.view(-1)
        return group_rows(numbers, self.adapter_places, weights, self.config.adapter_rank_steps)

    def locate(
        self, index: RowIndex, before_commit: bool = False, id_shift: int = 0, for_drafter: bool = False
    ) -> Rows:
        """`before_commit` places the tokens where they stood before this round's were appended."""
        lengths = self.history.previous_lengths if before_commit else self.history.lengths
        return self.kernels.locate(self.history, lengths, index, id_shift, self.skipped if for_drafter else None)


def _aligned_bytes(shape: tuple[int, ...], dtype: torch.dtype) -> int:
    return math.ceil(math.prod(shape) * dtype.itemsize / 256) * 256
