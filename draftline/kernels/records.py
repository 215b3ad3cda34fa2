"""The arguments that both sets of kernels share."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from draftline.kernels.adapters import Adapters

PAGE = 16
"""Positions in a block of the KV cache."""
FP8, FP8_LARGEST = torch.float8_e4m3fn, 448.0


def upload(values: ArrayLike, device: torch.device, dtype: torch.dtype = torch.int32) -> torch.Tensor:
    """Copies host values to `device` without waiting for the work queued there."""
    tensor = (values if isinstance(values, torch.Tensor) else torch.from_numpy(np.array(values))).to(dtype)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


class Norm(NamedTuple):
    gain: torch.Tensor
    eps: float


class Packing(NamedTuple):
    """What turns a quantised weight's codes into numbers. `kernels/packing.py` has the layout."""

    scales: torch.Tensor
    """[groups, outputs, 1 or 2], in the model's dtype: the scale, and perhaps the zero point."""
    bits: int
    group: int
    """How many inputs share a scale."""
    inputs: int

    @property
    def has_zeros(self) -> bool:
        return self.scales.shape[2] == 2


class Linear(NamedTuple):
    """A weight, as the products take it."""

    weight: torch.Tensor
    """[outputs, inputs]; or with a `packing`, each output's codes in int32 words."""
    bias: torch.Tensor | None = None
    addend: torch.Tensor | None = None
    """float32 [N, outputs], for one call: added after the bias, before whatever is fused in. -0.0 changes no bit."""
    packing: Packing | None = None

    @property
    def outputs(self) -> int:
        return len(self.weight)

    @property
    def bits(self) -> int:
        """Of each weight."""
        return self.packing.bits if self.packing else 8 * self.weight.element_size()


class SigmoidRouting(NamedTuple):
    """An expert's share is the sigmoid of its logit, and a shared one's is 1."""

    bias: torch.Tensor
    """float32. It is added to the sigmoids for the choice alone."""
    groups: int
    best_groups: int
    """Experts are chosen from so many groups, ranked by the sum of their best two."""
    scale: float


class Experts(NamedTuple):
    router: Linear
    gate_up: Linear
    """One expert's outputs after another's, each with gate and up in turn."""
    down: Linear
    top_k: int
    renormalises: bool
    """Whether the chosen experts' shares are made to add up to 1."""
    routed: int
    """How many experts the router chooses from. It may have further outputs."""
    has_shared: bool = False
    """Whether one more expert takes every row, weighed by the sigmoid of the router's next output."""
    sigmoid: SigmoidRouting | None = None
    """None is a softmax."""
    is_gelu: bool = False
    gains: torch.Tensor | None = None
    """float32: a factor for each expert's output."""
    shared_apart: tuple[Linear, Linear] | None = None
    """The shared expert's two layers, if their format is not the others'. Otherwise they end the two stacks."""

    @property
    def stacked(self) -> int:
        return self.routed + (self.has_shared and not self.shared_apart)

    @property
    def width(self) -> int:
        """Of one expert, between its two layers."""
        return self.gate_up.outputs // (2 * self.stacked)


class DeltaSizes(NamedTuple):
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int

    @property
    def values(self) -> int:
        return self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        """Queries, keys and values, side by side."""
        return 2 * self.key_heads * self.key_size + self.values


class DeltaNet(NamedTuple):
    """What lies between a Gated DeltaNet's two projections, in float32."""

    sizes: DeltaSizes
    taps: torch.Tensor
    """[taps, channels], the oldest input's first."""
    decay: torch.Tensor
    decay_bias: torch.Tensor
    norm: Norm


class Stream(NamedTuple):
    """The residual stream, and what the next projection reads of it.

    On a GPU a norm has no kernel: the projection before it multiplies by the gain and sums the squares,
    and the one after it divides by their root.
    """

    residual: torch.Tensor
    """float32 [N, H]."""
    values: torch.Tensor
    """The normed rows; if there are `squares`, still to be divided by their root mean."""
    squares: torch.Tensor | None = None
    eps: float = 0.0
    zeros: torch.Tensor | None = None
    """Where the next norm's squares will be summed."""


class KeyRange(NamedTuple):
    """An FP8 cache holds (key - centre) / scale. The centre moves all of a row's scores alike: no reader needs it."""

    centre: torch.Tensor | None = None
    """float32 [KV heads * head size]."""
    scale: float = 1.0
    """A power of two."""


class LayerCache(NamedTuple):
    keys: torch.Tensor
    """[blocks * PAGE, KV heads, head size], in the model's dtype or in FP8."""
    values: torch.Tensor
    """The same, or, in latent attention, a view of each key's first features."""
    scratch: torch.Tensor
    """float32 room for attention's partial results, shared by all layers."""
    key_range: KeyRange = KeyRange()


class RecurrentCache(NamedTuple):
    """One layer's. Rows are slots and then snapshots. The other three are rings of the latest positions."""

    states: torch.Tensor
    """float32 [rows, heads, key size, value size]."""
    inputs: torch.Tensor
    """[rows, ring, channels], before the convolution."""
    mixed: torch.Tensor
    """[slots, ring, channels], after it."""
    rates: torch.Tensor
    """float32 [slots, ring, 2 * heads]."""

    @property
    def ring(self) -> int:
        return self.inputs.shape[1]


class Recurrence(NamedTuple):
    """By slot. A pass takes the state from `held` to its run's end, or to just before the newest token."""

    held: torch.Tensor
    """How many tokens the state has taken in."""
    lengths: torch.Tensor
    marks: torch.Tensor
    """With so many tokens taken in, the state is also copied to the row in `snapshots`."""
    snapshots: torch.Tensor


class AttentionInputs(NamedTuple):
    """Query and key features are ordered so that RoPE turns neighbours."""

    qkv: Linear
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    norms_values: bool = False
    """As it does the keys, but without a gain."""


class LatentInputs(NamedTuple):
    projection: Linear
    """To the queries or their low-rank form, the latent, and the part of the key that RoPE turns."""
    query_norm: Norm | None
    latent_norm: Norm


@dataclass(eq=False)
class Runs:
    """Cuts the rows of a pass into runs that each belong to one sequence. Within one, positions ascend."""

    lengths: list[int]
    device: torch.device
    _tile_starts: dict[int, torch.Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.longest, self.most_runs = max(self.lengths), len(self.lengths)
        self.starts: list[int] = np.cumsum([0, *self.lengths]).tolist()

    def tile_starts(self, tile_rows: int) -> torch.Tensor:
        """First rows of the pieces of at most `tile_rows`, then the row count."""
        if tile_rows not in self._tile_starts:
            bounds = zip(self.starts, self.starts[1:], strict=False)
            starts = [row for start, end in bounds for row in range(start, end, tile_rows)]
            self._tile_starts[tile_rows] = upload([*starts, self.starts[-1]], self.device)
        return self._tile_starts[tile_rows]

    def whole_starts(self) -> torch.Tensor:
        """First rows of the runs, then the row count."""
        return self.tile_starts(2**30)

    def cuts_now(self, tile_rows: int) -> bool:
        """Whether `tile_starts` would queue kernels, whose result the next one may not read early."""
        return False


class PackedRuns(Runs):
    """Runs whose lengths only the device knows. They count as one long run, and spare tiles are empty."""

    def __init__(self, within: torch.Tensor, most_runs: int) -> None:
        """`within` is each row's place in its run."""
        super().__init__([len(within)], within.device)
        self._within, self.most_runs = within, most_runs

    def tile_starts(self, tile_rows: int) -> torch.Tensor:
        if self.cuts_now(tile_rows):
            most_tiles = min(self.longest // tile_rows + self.most_runs, self.longest)
            begun = (self._within % tile_rows == 0).cumsum(0, dtype=torch.int32)
            tiles = torch.arange(most_tiles + 1, dtype=torch.int32, device=self.device)
            self._tile_starts[tile_rows] = torch.searchsorted(begun, tiles, right=True, out_int32=True)
        return self._tile_starts[tile_rows]

    def cuts_now(self, tile_rows: int) -> bool:
        return tile_rows not in self._tile_starts


class SharedRuns(Runs):
    """Runs of at most `longest` rows, whose `starts` only the device knows."""

    def __init__(self, starts: torch.Tensor, longest: int) -> None:
        super().__init__([longest] * (len(starts) - 1), starts.device)
        self._starts = starts

    def tile_starts(self, tile_rows: int) -> torch.Tensor:
        if self.cuts_now(tile_rows):  # Spare tiles are empty.
            cuts = torch.arange(0, self.longest, tile_rows, dtype=torch.int32, device=self.device)
            starts = torch.minimum(self._starts[:-1, None] + cuts, self._starts[1:, None])
            self._tile_starts[tile_rows] = torch.cat([starts.flatten(), self._starts[-1:]])
        return self._tile_starts.get(tile_rows, self._starts)

    def cuts_now(self, tile_rows: int) -> bool:
        return tile_rows < self.longest and tile_rows not in self._tile_starts


class Nodes(NamedTuple):
    """What a sequence verifies in a round: its newest token, then its drafts, as a chain or a tree."""

    depths: torch.Tensor
    ancestors: torch.Tensor
    """[nodes, depth + 1]: the path from the root, padded with the node itself."""
    per_slot: int = 0
    """If not 0, each slot has a tree of its own, in so many rows of both tables."""

    def of(self, slot: int) -> "Nodes":
        own = slice(slot * self.per_slot, (slot + 1) * self.per_slot)
        return Nodes(self.depths[own], self.ancestors[own]) if self.per_slot else self

    def first_depths(self, slots: torch.Tensor, width: int) -> torch.Tensor:
        """Of so many nodes of each slot's own tree in turn."""
        return self.depths.view(-1, self.per_slot)[:, :width].index_select(0, slots).flatten()


class TreeRows(NamedTuple):
    """Node n is stored n places after its root, and attends as if it stood at its depth."""

    nodes: torch.Tensor
    """[N]: 0 for a root or a prompt row. A tree's nodes are in order, in one run or several."""
    depths: torch.Tensor
    ancestors: torch.Tensor
    per_slot: int = 0

    def of(self, slot: int) -> Nodes:
        return Nodes(self.depths, self.ancestors, self.per_slot).of(slot)


class Rows(NamedTuple):
    """int32 [N] each."""

    slots: torch.Tensor
    positions: torch.Tensor
    """Where the row is cached. A row at a negative position is padding: it touches no sequence's entries."""
    rope_rows: torch.Tensor
    ids: torch.Tensor


class RowIndex(NamedTuple):
    """Rows relative to their sequences, so that one index serves every round of a spec."""

    slots: torch.Tensor
    """By entry. The others are int32 [N]."""
    entries: torch.Tensor
    offsets: torch.Tensor
    """From the sequence's length to where the row is cached."""
    logical_offsets: torch.Tensor
    """The same, to where it stands in the text. They differ for tree nodes alone."""


class Layout(NamedTuple):
    rows: Rows
    runs: Runs
    rope_table: torch.Tensor
    """float32 [positions, head size]: cosine and sine in turn."""
    block_table: torch.Tensor
    """[slots, blocks]. Block 0 belongs to nobody."""
    tree: TreeRows | None = None
    visible: torch.Tensor | None = None
    """uint8 [slots, positions]: keys marked 0 are passed over."""
    memo: dict[Hashable, Any] | None = None
    """Starts empty. The first layer notes there what attention works out from the rest, for the others."""
    recurrence: Recurrence | None = None
    adapters: Adapters | None = None
    window: int | None = None
    """A row sees no key that stands so many places or more before it, and those need not be in the cache."""
    last_keys: torch.Tensor | None = None
    """int32 [N]: how far each row sees, if some see past themselves. Within a run they never descend."""
    sliding_blocks: torch.Tensor | None = None
    sliding_rope: torch.Tensor | None = None
    """These two stand in for `block_table` and `rope_table` in a model's sliding layers, if those have their own."""

    def within(self, window: int) -> "Layout":
        """For a sliding layer."""
        return self._replace(
            window=window,
            block_table=self.block_table if self.sliding_blocks is None else self.sliding_blocks,
            rope_table=self.rope_table if self.sliding_rope is None else self.sliding_rope,
        )


class Edits(NamedTuple):
    """Requests' changes to the embedding table: keep * the table's row + the edit's."""

    slots: torch.Tensor
    """Of each row to look up."""
    sets: torch.Tensor
    """By slot; 0 is none."""
    keys: torch.Tensor
    """Ascending: set * `vocab_size` + id."""
    rows: torch.Tensor
    keep: torch.Tensor
    vocab_size: int


class Given(NamedTuple):
    """Embeddings that stand in for the table's."""

    places: torch.Tensor
    """Of each row to look up: its place in `rows`, or -1."""
    rows: torch.Tensor


class Codebooks(NamedTuple):
    """DFlash 2's two tables, [vocabulary, rank], which score how well one token follows another."""

    predecessors: torch.Tensor
    successors: torch.Tensor


class SamplingState(NamedTuple):
    """One entry per slot."""

    temperature: torch.Tensor
    top_k: torch.Tensor
    top_p: torch.Tensor
    min_p: torch.Tensor
    noise_key: torch.Tensor


class History(NamedTuple):
    """Per slot: its tokens, followed by its drafts, followed by -1."""

    tokens: torch.Tensor
    lengths: torch.Tensor
    previous_lengths: torch.Tensor
    """The lengths before the latest commit."""
    rope_shift: torch.Tensor
    draft_limit: torch.Tensor


def cache_cells(block_table: torch.Tensor, slots: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Where positions are in the cache. Padding goes to block 0."""
    inside = positions.clamp(min=0)
    cells = block_table[slots, inside // PAGE].long() * PAGE + inside % PAGE
    return cells * (positions >= 0)
