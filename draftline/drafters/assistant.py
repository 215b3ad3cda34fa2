"""Drafts with an assistant, which reads the target's cache and so runs in the target's process."""

from typing import cast

from draftline.drafters.network import pick_draft
from draftline.kernels.records import LayerCache
from draftline.models.heads.assistant import Assistant, AssistantSpec
from draftline.rounds.batch_state import BatchState
from draftline.rounds.inputs import Inputs
from draftline.rounds.spec import RoundSpec
from draftline.rounds.stages import CacheCost
from draftline.rounds.target import TargetModel


class AssistantDrafter:
    def __init__(self, spec: AssistantSpec, target: TargetModel, live_vocab: int, hook: str | None) -> None:
        table = target.decoder.table
        self._assistant = Assistant(spec, live_vocab, table.device, table.dtype)
        self._target, self._borrowed, self._hook = target, spec.borrowed_layers, hook

    def cache_cost(self) -> CacheCost:
        return CacheCost("cpu", 0, 0)

    def attach(self, state: BatchState, blocks: int) -> None:
        """After the target's."""
        self._state, rope = state, self._assistant.make_rope(state.config.capacity)
        self._inputs = Inputs(state, self._target.decoder.table, rope, self._hook)
        self._caches = [cast(LayerCache, self._target.cache.by_layer[number]) for number in self._borrowed]

    def propose(self, spec: RoundSpec) -> None:
        if spec.proposals:
            self._state.graphs.run("draft", spec, self._propose)

    def _propose(self, spec: RoundSpec) -> None:
        """Every step stands at the newest token, and sees the keys that the target's row before it saw."""
        state, inputs, index = self._state, self._inputs, self._state.index(spec)
        layout = inputs.layout(spec, state.locate(index.drafting_index([-2], [-1])), index.runs([1] * spec.batch_size))
        hidden = state.features.index_select(0, state.packing(spec, after_commit=True).newest_tokens(state.report))
        for step in range(spec.proposals or 0):
            embedded = inputs.embed(spec, state.locate(index.drafting_index([step - 1])))
            output = self._assistant.forward(embedded, hidden, layout, self._caches)
            pick_draft(state, spec, self._assistant.logits(output), None, step)
            if step + 1 != spec.proposals:
                hidden = self._assistant.as_targets(output)
