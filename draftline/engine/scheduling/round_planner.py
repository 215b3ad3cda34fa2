"""From the scheduler's plan to a round's spec: how many drafts, and which extras."""

import statistics
from collections.abc import Iterator
from itertools import product

from draftline.drafters.choice import DrafterChoice
from draftline.engine.scheduling.draft_length import DraftLengthPolicy
from draftline.engine.scheduling.scheduler import Plan
from draftline.rounds.batch_state import BatchConfig
from draftline.rounds.layers import row_class
from draftline.rounds.spec import Chunk, RoundSpec, size_class


class RoundPlanner:
    def __init__(
        self, config: BatchConfig, drafter: DrafterChoice, default_length: int | None, on_cpu: bool = False
    ) -> None:
        self._config, self._is_tree, self._default_length = config, drafter.tree is not None, default_length
        self._has_drafter = drafter.kind != "none"
        self._on_cpu = on_cpu
        self._fixed_length = drafter.tree.size if drafter.tree else drafter.window
        self.policy = DraftLengthPolicy(config.max_drafts, on_cpu)

    def spec(self, plan: Plan) -> RoundSpec:
        count = len(plan.decoding)
        given = [s.request.prompt for s, start, _ in plan.prefills if start < s.given_length]
        client_drafts = [s.request.client_drafts for s in plan.decoding if s.request.client_drafts]
        if client_drafts:
            given = [s.request.prompt for s in plan.decoding if s.num_computed_tokens < s.given_length]
            drafts, proposals = max(len(drafts.ids) for drafts in client_drafts), None
        else:
            proposals = self._draft_length(plan)
            drafts = proposals or 0
            if not (self._config.cuda_graphs or self._fixed_length):  # A graph would rather verify empty places.
                drafts = min(drafts, max((sequence.proposed for sequence in plan.decoding), default=0))
        is_graph = self._config.cuda_graphs and not plan.prefills and not given
        scored = [i for i, chunk in enumerate(plan.prefills) if chunk.sequence.request.returns.context_logits]
        return RoundSpec(
            chunks=tuple(Chunk(end - start, sequence.prompt_length - end) for sequence, start, end in plan.prefills),
            decoding=self._config.padded_batch(count) if is_graph else count,
            drafts=drafts,
            proposals=proposals,
            tree=self._is_tree and bool(proposals),
            sampled=any(sequence.request.sampling.temperature for sequence in plan.sequences),
            edited=any(sequence.edit_set for sequence in plan.sequences),
            given=bool(given),
            positioned=any(prompt.position_ids is not None for prompt in given),
            added_layers=max((len(prompt.layer_rows) for prompt in given if prompt.layer_rows is not None), default=0),
            scored=scored[0] if scored else None,
            strict=bool(client_drafts),
        )

    def warm_up_specs(self, every_kind: bool = False) -> Iterator[RoundSpec]:
        """Between them they compile every kernel and capture the graphs that default requests use, or any."""
        config, switch = self._config, (False, True) if every_kind else (False,)
        kinds = [
            RoundSpec((), 0, length or 0, length, self._is_tree and bool(length), sampled, edited)
            for length, sampled, edited in product(self._warm_up_lengths(every_kind), switch, switch)
        ]
        prompts = {min(row_class(rows + 1), config.max_batch_tokens) for rows in range(config.max_batch_tokens)}
        for rows in sorted(prompts, reverse=True):  # The largest first, so that the others fit in its memory.
            yield kinds[-1]._replace(chunks=(Chunk(rows, 0),), sampled=True)
        for count in sorted({config.padded_batch(count + 1) for count in range(config.max_batch_size)}, reverse=True):
            yield from (spec._replace(decoding=count) for spec in kinds)
            yield from (spec._replace(chunks=(Chunk(1, 0),), decoding=count - 1) for spec in kinds if spec.proposals)

    def _warm_up_lengths(self, every_kind: bool) -> list[int | None]:
        if not self._has_drafter or (self._default_length == 0 and not every_kind):
            return [None]
        if every_kind and not self._fixed_length:
            return [None, *range(1, self._config.max_drafts + 1)]
        only = self._fixed_length or self._default_length
        return [None, only] if only else [None, *self.policy.lengths[1:]]

    def _draft_length(self, plan: Plan) -> int | None:
        drafting = [sequence for sequence in plan.sequences if sequence.draft_limit]
        if not drafting or self._fixed_length:
            return self._fixed_length if drafting else None
        asked = [sequence.draft_limit for sequence in drafting if not sequence.is_adaptive]
        if len(asked) < len(drafting):
            asked.append(self._automatic_length(plan))
        # A drafter with a cache reads prompts in any case, so that it can join in when drafts pay again.
        return max(asked) or (0 if any(chunk.sequence.fills_draft_cache for chunk in plan.prefills) else None)

    def _automatic_length(self, plan: Plan) -> int:
        batch = size_class(len(plan.sequences))
        if self._on_cpu:  # There every row costs, so a single round of vain drafts shows.
            room = statistics.median_high(s.max_tokens - len(s.tokens) - 1 for s in plan.sequences)
            return self.policy.choose(batch, room)
        # A prompt round's cost says nothing of the length, so it is no place to try another.
        is_joined = plan.prefills and any(sequence.is_adaptive for sequence in plan.decoding)
        return self.policy.latest if is_joined else self.policy.choose(batch)
