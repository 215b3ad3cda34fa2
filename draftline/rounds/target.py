"""The target's pass."""

import torch

from draftline.kernels.records import cache_cells
from draftline.models.cache import KVCache
from draftline.models.decoder import Decoder
from draftline.rounds.batch_state import BatchState
from draftline.rounds.inputs import Inputs
from draftline.rounds.layers import Layers
from draftline.rounds.spec import RoundSpec
from draftline.rounds.stages import CacheCost


class TargetModel:
    def __init__(self, decoder: Decoder, hook: str | None) -> None:
        self.decoder, self._hook = decoder, hook

    def cache_cost(self) -> CacheCost:
        return CacheCost.on(self.decoder.table.device, self.decoder.cache_shape.block_bytes)

    def attach(self, state: BatchState, blocks: int) -> None:
        self._state = state
        rope = self.decoder.make_rope(state.config.capacity)
        self._inputs = Inputs(state, self.decoder.table, rope, self._hook)
        self.cache = KVCache(self.decoder.cache_shape, blocks, state.device)
        self._layers = Layers.of_decoder(state, self.decoder, self.cache, rope.table, state.config.feature_layers)

    def forward(self, spec: RoundSpec) -> None:
        if spec.is_static:  # Sampling comes later, so it needs no graph of its own here.
            spec = spec._replace(sampled=False)
        self._state.graphs.run("target", spec, self._forward)

    def keep_paths(self, spec: RoundSpec) -> None:
        self._state.graphs.run("keep paths", spec, self._keep_paths)

    def _forward(self, spec: RoundSpec) -> None:
        state, inputs, index = self._state, self._inputs, self._state.index(spec)
        rows = state.locate(index.rows)
        given = state.given_index[0, : spec.num_tokens] if spec.given else None
        layout = inputs.layout(spec, rows, index.target_runs, given, index.tree_rows)
        embedded = inputs.embed(spec, rows, given)
        *states, hidden = self._layers.forward(embedded, layout, inputs.layer_rows(spec, given))
        choosing = hidden if index.logit_rows is None else hidden[index.logit_rows]
        self.decoder.logits(choosing, state.logits[: spec.logit_rows])
        if spec.scored is not None:
            start, end = index.starts[spec.scored : spec.scored + 2]
            self.decoder.logits(hidden[start:end], state.context_logits[: end - start])
        if spec.proposals is not None and state.config.feature_layers:
            features = state.features[: spec.num_tokens].split(state.config.hidden_size, dim=1)
            for part, hidden_state in zip(features, states, strict=True):
                part.copy_(hidden_state)

    def _keep_paths(self, spec: RoundSpec) -> None:
        state, steps = self._state, self._state.index(spec).ancestors.shape[1]
        slots = state.batch[len(spec.chunks) : spec.batch_size, None]
        roots = state.history.previous_lengths[slots] - 1
        stored = roots + state.paths[: spec.decoding, :steps]
        logical = roots + torch.arange(steps, device=state.device)
        self.cache.move(*(cache_cells(state.block_table, slots, places).flatten() for places in (stored, logical)))
