"""Makes a graph of a network's layers in the rounds whose spec never recurs: those that read prompts."""

from collections.abc import Callable, Hashable, Sequence

import torch

from draftline.kernels.records import Layout, Rows, Runs, TreeRows, upload
from draftline.models.cache import KVCache
from draftline.models.decoder import Decoder
from draftline.rounds.batch_state import BatchState

Network = Callable[[torch.Tensor, Layout, Sequence[torch.Tensor]], list[torch.Tensor]]
"""Takes embedded rows, their layout and other inputs. Each input and output has an entry for every row."""


def row_class(rows: int) -> int:
    """16, 32, 64, then multiples of 128, which the matrix tiles would fill anyway; past 2,048, eight to a doubling."""
    power = max(1 << (rows - 1).bit_length(), 16)
    step = max(min(power, 128), power // 16)
    return -(-rows // step) * step


class PaddedRuns(Runs):
    """Stands for any runs over so many rows. Its tiles stay at one address, and the spare ones are empty."""

    def __init__(self, rows: int, most_runs: int, real: Runs) -> None:
        super().__init__([rows], real.device)
        self._most_runs, self._real = most_runs, real

    def stand_for(self, real: Runs) -> None:
        self._real = real
        for tile_rows in self._tile_starts:
            self._fill(tile_rows)

    def tile_starts(self, tile_rows: int) -> torch.Tensor:
        if tile_rows not in self._tile_starts:
            most_tiles = min(self.longest // tile_rows + self._most_runs, self.longest)
            self._tile_starts[tile_rows] = upload([0] * (most_tiles + 1), self.device)
            self._fill(tile_rows)
        return self._tile_starts[tile_rows]

    def _fill(self, tile_rows: int) -> None:
        starts, real = self._tile_starts[tile_rows], self._real.tile_starts(tile_rows)
        starts[: len(real)] = real
        starts[len(real) :].fill_(self._real.starts[-1])


class Layers:
    """Copies a pass's inputs to buffers of its own, padded to a row class. No row's bits depend on padding."""

    def __init__(self, state: BatchState, network: Network, rope_table: torch.Tensor) -> None:
        self._state, self._network, self._rope_table = state, network, rope_table
        # A draft model reads one more row per prompt, and an empty tile looks one past the last.
        self._capacity = row_class(len(state.features) + state.config.max_batch_size) + 1
        self._buffers: dict[Hashable, torch.Tensor] = {}
        self._runs: dict[Hashable, PaddedRuns] = {}
        self._outputs: list[torch.Tensor] = []

    @classmethod
    def of_decoder(
        cls,
        state: BatchState,
        decoder: Decoder,
        cache: KVCache,
        rope_table: torch.Tensor,
        feature_layers: Sequence[int],
    ) -> "Layers":
        """They give the residual stream entering each feature layer, then the output of the final norm."""
        return cls(
            state, lambda rows, layout, added: decoder.forward(rows, layout, cache, added, feature_layers), rope_table
        )

    def forward(self, rows: torch.Tensor, layout: Layout, others: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if not self._state.graphs.can_start:
            return self._network(rows, layout, others)
        count, size = len(rows), row_class(len(rows))
        held_rows, held_layout = self._hold("rows", rows, size), self._hold_layout(layout, size)
        held_others = [self._hold(("input", number), other, size) for number, other in enumerate(others)]

        def run() -> None:
            outputs = self._network(held_rows, held_layout, held_others)
            for number, output in enumerate(outputs):
                self._hold(number, output, size)
            self._outputs = [self._buffers[number] for number in range(len(outputs))]

        variant = layout.tree is None, layout.rope_table is self._rope_table, len(others)
        self._state.graphs.replay((id(self), size, *variant), run)
        return [output[:count] for output in self._outputs]

    def _hold_layout(self, layout: Layout, size: int) -> Layout:
        slots, positions, rope_rows, ids = layout.rows
        rows = Rows(
            self._hold("slots", slots, size),
            self._hold("positions", positions, size, padding=-1),
            self._hold("rope rows", rope_rows, size, padding=0),
            ids,
        )
        rope_table, tree = layout.rope_table, layout.tree
        if rope_table is not self._rope_table:
            rope_table = self._hold("rope table", rope_table, size)
        if tree:
            tree = TreeRows(*(self._hold(name, part, size) for name, part in tree._asdict().items()))
        key = size, tree is None
        if key not in self._runs:
            self._runs[key] = PaddedRuns(size, size if tree else self._state.config.max_batch_size, layout.runs)
        self._runs[key].stand_for(layout.runs)
        return layout._replace(rows=rows, runs=self._runs[key], rope_table=rope_table, tree=tree)

    def _hold(self, name: Hashable, tensor: torch.Tensor, size: int, padding: int | None = None) -> torch.Tensor:
        """Without `padding`, the rows after the tensor's keep what an earlier pass left there."""
        if name not in self._buffers:
            self._buffers[name] = tensor.new_zeros(self._capacity, *tensor.shape[1:])
        buffer = self._buffers[name]
        buffer[: len(tensor)] = tensor
        if padding is not None:
            buffer[len(tensor) : size].fill_(padding)
        return buffer[:size]
