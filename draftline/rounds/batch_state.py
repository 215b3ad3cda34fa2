"""Every tensor that passes between the stages of a round, carved from one buffer."""

import math

import torch

from draftline.compat import former_name
from draftline.kernels import kernels_for
from draftline.kernels.adapters import Adapters, group_rows
from draftline.kernels.budgets import Shares
from draftline.kernels.records import History, Nodes, Recurrence, RowIndex, Rows, SamplingState
from draftline.rounds.batch_config import SLOT_FIELDS, BatchConfig, aligned_bytes
from draftline.rounds.graphs import Graphs
from draftline.rounds.index import RoundIndex, nodes_of
from draftline.rounds.packing import Packing, RunTable, SharedPacking
from draftline.rounds.spec import RoundSpec
from draftline.rounds.stream import Stream

PADDING_LENGTH = -(2**20)
NO_EDIT = 2**62
OVERFLOWED = -1
"""Stands in the report for a token whose logits were not finite."""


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
            start += aligned_bytes(shape, dtype)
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
