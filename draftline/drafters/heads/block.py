"""Drafts a whole chain in one pass (DFlash, DSpark, DFlash 2).

The cache holds a key and a value for each token that the target has read, made from its features. A block is the
newest token, the anchor, and masks after it. Its own entries follow those, until the next round overwrites them.
"""

import numpy as np
import torch

from draftline.drafters.network import NetworkDrafter
from draftline.kernels.records import RowIndex, Rows, upload
from draftline.models.heads.blocks.head import BlockHead, Markov
from draftline.rounds.batch_state import BatchState
from draftline.rounds.spec import RoundSpec


class BlockDrafter(NetworkDrafter):
    def __init__(self, head: BlockHead, hook: str | None) -> None:
        super().__init__(head.table, head.cache_shape, head.make_rope, hook, head.config.input_embedding_scale)
        self._head = head

    def attach(self, state: BatchState, blocks: int) -> None:
        super().attach(state, blocks)
        # Its RoPE counts an image's tokens one by one, as its trainers do, whatever positions the target gives them.
        self._history = state.history._replace(rope_shift=torch.zeros_like(state.history.rope_shift))

    def _propose(self, spec: RoundSpec) -> None:
        state, packing = self._state, self._state.packing(spec, after_commit=True)
        rows = self._locate(packing.chain_rows, self._history.previous_lengths)
        layout = self._inputs.layout(spec, rows, packing.chain_runs)
        self._head.remember(state.features[: spec.num_tokens], layout, self.cache.layers)
        if spec.proposals:
            self._draft(spec, min(spec.proposals, self._head.config.most_drafts))

    def _draft(self, spec: RoundSpec, drafts: int) -> None:
        state, head, batch = self._state, self._head, self._state.batch[: spec.batch_size]
        anchors = self._inputs.locate(state.index(spec).drafting_index([-1]))
        hidden, logits = head.finish(self._run_blocks(spec, anchors, drafts))
        if head.markov:
            self._pick_in_turn(spec, head.markov, anchors.ids, logits)
        elif head.selector:
            best, candidates = logits.topk(head.config.selector_top_k, sorted=False)
            states, codebooks = state.kernels.linear(hidden, head.selector.projection), head.selector.codebooks
            state.kernels.walk_candidates(state.history, state.sampling, batch, best, candidates, states, codebooks)
        else:
            self._perturb(spec, logits, range(drafts))
            state.kernels.pick_drafts(state.history, batch, logits, head.token_ids, 0)

    def _run_blocks(self, spec: RoundSpec, anchors: Rows, drafts: int) -> torch.Tensor:
        """The output for every entry's first draft, then for the second, and so on. Blocks have no spare rows."""
        head, index, count = self._head, self._state.index(spec), spec.batch_size
        first = head.config.first_guessing_row
        size = first + drafts
        rows = self._locate(index.drafting_index(range(-1, size - 1)), self._history.lengths)
        causal = whole = self._inputs.layout(spec, rows, index.runs([size] * count))
        if not all(head.config.causal_layers):
            whole = causal._replace(last_keys=rows.positions.view(count, size)[:, -1:].repeat(1, size).flatten())
        layouts = [causal if is_causal else whole for is_causal in head.config.causal_layers]
        masks = head.masks[: size - 1].expand(count, -1, -1)
        blocks = torch.cat([self._inputs.embed(spec, anchors)[:, None], masks], dim=1)
        output = head.layers.forward(blocks, layouts, self.cache.layers)
        if count == 1:
            return output[first:]
        guessing = index.constant(("guessing", size), np.arange(count * size).reshape(count, size).T[first:].ravel)
        return output.index_select(0, guessing)

    def _pick_in_turn(self, spec: RoundSpec, markov: Markov, anchors: torch.Tensor, logits: torch.Tensor) -> None:
        kernels, batch, token_ids = self._state.kernels, self._state.batch[: spec.batch_size], self._head.token_ids
        previous = kernels.lookup(markov.table, anchors)
        for step, unbiased in enumerate(logits.split(spec.batch_size)):
            biased = kernels.linear(previous, markov.output._replace(addend=unbiased), torch.empty_like(unbiased))
            self._perturb(spec, biased, range(step, step + 1))
            previous = kernels.pick_and_look_up(self._state.history, batch, biased, token_ids, step, markov.table)

    def _perturb(self, spec: RoundSpec, logits: torch.Tensor, steps: range) -> None:
        """Adds the very noise that the target will add at each draft's position."""
        state, count = self._state, spec.batch_size

        def by_step() -> RowIndex:
            columns = np.divmod(np.arange(steps.start * count, steps.stop * count), count)
            offsets, entries = (upload(column, state.device) for column in columns)
            return RowIndex(state.batch[:count], entries, offsets, offsets)

        if spec.sampled:
            places = state.locate(state.index(spec).once(("by step", steps), by_step))
            state.kernels.perturb(logits, state.sampling, places.slots, places.positions, self._head.token_ids)

    def _locate(self, index: RowIndex, lengths: torch.Tensor) -> Rows:
        return self._state.kernels.locate(self._history, lengths, index, 0, self._state.skipped)
