"""The target's pass."""

from draftline.models.adapters.projection import Module
from draftline.models.cache import KVCache
from draftline.models.decoder import Decoder
from draftline.rounds import recurrence
from draftline.rounds.batch_state import BatchState
from draftline.rounds.exactness import Exactness, check_exactness
from draftline.rounds.inputs import Inputs
from draftline.rounds.spec import RoundSpec
from draftline.rounds.stages import CacheCost


class TargetModel:
    def __init__(self, decoder: Decoder, hook: str | None) -> None:
        self.decoder, self._hook = decoder, hook

    def cache_cost(self) -> CacheCost:
        shape = self.decoder.cache_shape
        return CacheCost.on(self.decoder.table.device, shape.block_bytes, shape.of_sliding.block_bytes)

    def adaptable_modules(self) -> list[Module]:
        return self.decoder.modules

    def attach(self, state: BatchState, blocks: int, sliding_blocks: int = 0) -> None:
        self._state = state
        self._inputs = Inputs(state, self.decoder.table, self.decoder.make_rope(state.config.capacity), self._hook)
        self.cache = KVCache(self.decoder.cache_shape, blocks, state.device, sliding_blocks)
        config, shape = state.config, self.decoder.cache_shape
        sizes = config.max_batch_size, config.snapshots, config.max_drafts, shape.dtype
        self.states = self.cache.add_states(shape.recurrent.tensors(*sizes)) if shape.recurrent else None

    def forward(self, spec: RoundSpec) -> None:
        # The sampler comes later, so it needs no graph of its own here.
        self._state.graphs.run("target", spec._replace(controlled=False, sampled=False), self._forward)

    def check_exactness(self) -> Exactness:
        return check_exactness(self.decoder, self.cache, self._state.config.capacity)

    def keep_paths(self, spec: RoundSpec) -> None:
        self._state.graphs.run("keep paths", RoundSpec(spec.batch_size), self._keep_paths)

    def _forward(self, spec: RoundSpec) -> None:
        state, inputs = self._state, self._inputs
        feature_layers = state.config.feature_layers if spec.proposals is not None else ()
        state.empty_inbox()
        if spec.budget:
            slots = state.run_table.slots[: spec.batch_size]
            state.kernels.share_budget(state.history, state.confidence, slots, state.shares(spec))
        packing = state.packing(spec)
        rows = state.locate(packing.rows)
        given = state.given_index[0, : spec.num_tokens] if spec.given else None
        layout = inputs.layout(spec, rows, packing.chain_runs, given, packing.tree_rows)
        added = inputs.layer_rows(given)
        if spec.adapted:
            layout = layout._replace(adapters=state.adapters(rows))
        if self.states:
            layout = recurrence.begin_pass(state, self.states, spec, layout)
        output_tokens = (
            packing.logit_tokens.flatten() if (spec.has_prefill or spec.budget) and not spec.scored else None
        )
        *states, hidden = self.decoder.forward(
            inputs.embed(spec, rows, given), layout, self.cache, added, feature_layers, output_tokens
        )
        self.decoder.logits(packing.gather(hidden) if spec.scored else hidden, state.logits[: spec.num_logits])
        if self.states:
            recurrence.end_pass(state, layout)
        if spec.scored:
            start, end = spec.scored
            self.decoder.logits(hidden[start:end], state.context_logits[: end - start])
        if feature_layers:
            features = state.features[: spec.num_tokens].split(state.config.hidden_size, dim=1)
            for part, hidden_state in zip(features, states, strict=True):
                part.copy_(hidden_state)

    def _keep_paths(self, spec: RoundSpec) -> None:
        state = self._state
        for entries, moves in zip((self.cache.entries, self.cache.sliding_entries), state.moves[1:], strict=True):
            if len(entries):
                state.kernels.move_rows(entries.flatten(0, 1).flatten(2), moves[: spec.batch_size])
