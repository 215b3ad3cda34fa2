"""Which entry each token of a pass belongs to. Worked out on the device, so that one graph serves any lengths."""

from functools import cached_property
from typing import NamedTuple

import torch

from draftline.kernels.budgets import Shares
from draftline.kernels.records import Nodes, PackedRuns, RowIndex, Runs, SharedRuns, TreeRows
from draftline.rounds.index import Memo
from draftline.rounds.spec import RoundSpec


class RunTable(NamedTuple):
    """int32, by entry. The last is padding, and takes the tokens that the others leave."""

    slots: torch.Tensor
    lengths: torch.Tensor
    offsets: torch.Tensor
    """Of the run's first token, from its sequence's length."""
    is_decoding: torch.Tensor


class Packing(Memo):
    """A decode round's is a constant. A prefill round's holds for one pass."""

    def __init__(self, spec: RoundSpec, table: RunTable, nodes: Nodes) -> None:
        super().__init__()
        self.table, self._spec, self._nodes = table, spec, nodes
        self.ends = table.lengths.cumsum(0, dtype=torch.int32)
        self.numbers = torch.arange(spec.num_tokens, dtype=torch.int32, device=self.ends.device)
        self.entries = torch.searchsorted(self.ends[:-1], self.numbers, right=True, out_int32=True)
        self.within = self.numbers - (self.ends - table.lengths)[self.entries]
        """Each token's place in its run."""
        self.offsets = self.within + table.offsets[self.entries]

    def changed(self, table: RunTable, extra_tokens: int) -> "Packing":
        """For a pass whose runs differ from the target's."""
        spec = self._spec
        return Packing(
            spec._replace(packed_tokens=spec.has_prefill * (spec.num_tokens + extra_tokens)), table, self._nodes
        )

    @property
    def chain_rows(self) -> RowIndex:
        """The target's tokens, were every sequence's drafts a chain."""
        return RowIndex(self.table.slots, self.entries, self.offsets, self.offsets)

    @cached_property
    def chain_runs(self) -> Runs:
        spec = self._spec
        if not spec.has_prefill:
            return Runs([spec.width] * spec.batch_size, self.ends.device)
        return _runs_from(self.within, spec.batch_size + 1)

    @property
    def rows(self) -> RowIndex:
        if not (tree := self.tree_rows):
            return self.chain_rows
        if tree.per_slot:  # Only decode rounds have such trees, and their shapes change with each.
            logical = self._nodes.first_depths(self.table.slots[:-1], self._spec.width) - 1
        else:
            logical = self.once("logical", lambda: self.offsets + tree.depths[tree.nodes] - tree.nodes)
        return self.chain_rows._replace(logical_offsets=logical)

    @cached_property
    def tree_rows(self) -> TreeRows | None:
        return TreeRows((self.offsets + 1).clamp(min=0), *self._nodes) if self._spec.tree else None

    @cached_property
    def logit_tokens(self) -> torch.Tensor:
        """[entries, width]: the token behind each row of logits. A prefill's rows are all its last."""
        back = torch.arange(-self._spec.drafts, 1, dtype=torch.int32, device=self.ends.device)
        return torch.addcmul(self._last_tokens[:, None], self.table.is_decoding[:-1, None], back)

    @cached_property
    def _last_tokens(self) -> torch.Tensor:
        return (self.ends[:-1] - 1).clamp(min=0)

    def newest_tokens(self, report: torch.Tensor) -> torch.Tensor:
        """Of each entry, the token whose logits gave its newest."""
        before = self.once("before", lambda: self._last_tokens - self.table.is_decoding[:-1] * self._spec.drafts - 1)
        return before + report[: self._spec.batch_size, 0]

    def gather(self, by_token: torch.Tensor) -> torch.Tensor:
        """The values of the tokens that have logits."""
        if not self._spec.has_prefill:
            return by_token[: self._spec.num_tokens]
        return by_token.index_select(0, self.logit_tokens.flatten())

    def scatter(self, by_token: torch.Tensor, values: torch.Tensor) -> None:
        """Writes [entries, up to width, ...] over the first tokens of each decoding entry. `by_token` has one
        spare place after the round's, which takes the other entries' values."""
        spec, width = self._spec, values.shape[1]
        if not spec.has_prefill:
            by_token[: spec.num_tokens].unflatten(0, (spec.batch_size, -1))[:, :width] = values
            return
        places = torch.where(self.table.is_decoding[:-1, None] > 0, self.logit_tokens[:, :width], spec.num_tokens)
        by_token[places] = values


class SharedPacking(Packing):
    """A round with a budget, as its target's pass has shared it out."""

    def __init__(self, spec: RoundSpec, table: RunTable, shares: Shares) -> None:
        Memo.__init__(self)
        self.table, self._spec, self._starts = table, spec, shares.starts
        self.entries, self.offsets, self.logit_tokens = shares[1:]

    @cached_property
    def chain_runs(self) -> Runs:
        starts = self._starts
        return SharedRuns(starts, self._spec.width) if starts.is_cuda else Runs(starts.diff().tolist(), starts.device)

    def newest_tokens(self, report: torch.Tensor) -> torch.Tensor:
        return self._starts[:-1] + (report[: self._spec.batch_size, 0] - 1)


def _runs_from(within: torch.Tensor, most_runs: int) -> Runs:
    if within.is_cuda:
        return PackedRuns(within, most_runs)
    starts = (within == 0).nonzero()[:, 0]
    return Runs(starts.diff(append=torch.tensor([len(within)])).tolist(), within.device)
