"""From the scheduler's plan to a round's spec: how many drafts, and how much padding."""

import statistics
from collections.abc import Iterator
from itertools import accumulate

from draftline.drafters.choice import DrafterChoice
from draftline.engine.scheduling.draft_length import DraftLengthPolicy
from draftline.engine.scheduling.scheduler import Plan
from draftline.rounds.batch_config import BatchConfig
from draftline.rounds.spec import RoundSpec, size_class, token_class


class RoundPlanner:
    def __init__(
        self, config: BatchConfig, drafter: DrafterChoice, default_length: int | None, on_cpu: bool = False
    ) -> None:
        self._config, self._drafter, self._default_length, self._on_cpu = config, drafter, default_length, on_cpu
        self._fixed_length = drafter.tree.size if drafter.tree else drafter.window
        self.pads = config.cuda_graphs
        """Whether specs are rounded up to the few that have graphs."""
        self.policy = DraftLengthPolicy(min(config.max_drafts, drafter.most_drafts or config.max_drafts), on_cpu)

    @property
    def chosen_length(self) -> int:
        """The latest for requests that leave it to the server."""
        return self._fixed_length or self._default_length or self.policy.latest

    def spec(self, plan: Plan) -> RoundSpec:
        prefills, count = plan.prefills, len(plan.sequences)
        unfinished = sum(not chunk.is_last for chunk in prefills)
        client_drafts = [s.request.client_drafts for s in plan.decoding if s.request.client_drafts]
        if client_drafts:
            drafts, proposals = max(len(drafts.ids) for drafts in client_drafts), None
        else:
            proposals = self._draft_length(plan, gives_tokens=unfinished < count)
            drafts = proposals or 0
            if not (self.pads or self._fixed_length):  # A graph would rather verify empty places.
                drafts = min(drafts, max((sequence.proposed for sequence in plan.decoding), default=0))
        starts = [0, *accumulate(chunk.end - chunk.start for chunk in prefills)]
        scored = [(starts[n], starts[n + 1]) for n, chunk in enumerate(prefills) if chunk.sequence.needs_context_logits]
        tokens = starts[-1] + len(plan.decoding) * (drafts + 1) if prefills else 0
        controlled = any(sequence.is_controlled for sequence in plan.sequences)
        sampled = any(sequence.request.sampling.temperature for sequence in plan.sequences)
        if self.pads:  # Idle kernels cost a prefill round or a sampling one little, and save many graphs.
            count, unfinished = self._config.padded_batch(count, bool(prefills)), 0
            tokens, sampled = tokens and token_class(tokens), sampled or bool(prefills)
            controlled = controlled or sampled
        tree = self._drafter.tree is not None and bool(proposals)
        kind = tree, controlled, sampled, bool(client_drafts), scored[0] if scored else None
        adapted = self._config.max_adapters > 0 and any(sequence.adapter for sequence in plan.sequences)
        return RoundSpec(count, tokens, drafts, proposals, *kind, unfinished, adapted)

    def warm_up_specs(self, every_length: bool = False) -> Iterator[RoundSpec]:
        """Those of requests that leave the draft length to the server, or of any. The largest come first, so
        that the others fit in their memory."""
        config, counts = self._config, range(self._config.max_batch_size, 0, -1)
        lengths = self._warm_up_lengths(every_length)
        has_own_cache = any(lengths) and self._drafter.has_cache and not self._drafter.window
        for length in [*lengths, 0] if has_own_cache else lengths:
            plain = RoundSpec(0, 0, length or 0, length, self._drafter.tree is not None and bool(length))
            spec = plain._replace(controlled=True, sampled=True)
            # Without graphs only kernels are compiled, and far fewer rounds reach them all.
            prefill_counts = counts if self.pads else counts[-1:] if length in (lengths[0], 0) else ()
            for count in dict.fromkeys(config.padded_batch(count, has_prefill=True) for count in prefill_counts):
                most = config.max_batch_tokens + (count - 1) * spec.width
                for tokens in dict.fromkeys(token_class(tokens) for tokens in range(most, 0, -1)):
                    yield spec._replace(batch_size=count, packed_tokens=tokens)
            if length != 0:
                for count in dict.fromkeys(config.padded_batch(count) for count in counts):
                    yield from self.kinds_of(plain._replace(batch_size=count))

    def kinds_of(self, plain: RoundSpec) -> tuple[RoundSpec, ...]:
        """Those of a decode round that are warmed up."""
        full = plain._replace(controlled=True, sampled=True)
        return (full, full._replace(sampled=False), plain) if self.pads else (full,)

    def _warm_up_lengths(self, every_length: bool) -> list[int | None]:
        if self._drafter.kind == "none" or (self._default_length == 0 and not every_length):
            return [None]
        if every_length and not self._fixed_length:
            return [*range(self._config.max_drafts, 0, -1), None]
        only = self._fixed_length or self._default_length
        return [only, None] if only else [*self.policy.lengths[:0:-1], None]

    def _draft_length(self, plan: Plan, gives_tokens: bool) -> int | None:
        """`gives_tokens` is false for a round of prefills that all go on."""
        drafting = [sequence for sequence in plan.sequences if sequence.draft_limit]
        if not drafting or self._drafter.window:
            return self._drafter.window if drafting else None
        if not gives_tokens or self._fixed_length:
            length = self._fixed_length if gives_tokens else 0
        else:
            asked = [sequence.draft_limit for sequence in drafting if not sequence.is_adaptive]
            length = max([*asked, self._automatic_length(plan)] if len(asked) < len(drafting) else asked)
        # A drafter with a cache joins prefills in any case, so that it is ready when drafts pay again.
        return length or (0 if any(chunk.sequence.fills_draft_cache for chunk in plan.prefills) else None)

    def _automatic_length(self, plan: Plan) -> int:
        batch = size_class(len(plan.sequences))
        if self._on_cpu:  # There every token costs, so a single round of vain drafts shows.
            room = statistics.median_high(s.max_tokens - len(s.tokens) - 1 for s in plan.sequences)
            return self.policy.choose(batch, room)
        # A prefill round's cost says nothing of the length, so it is no place to try another.
        is_joined = plan.prefills and any(sequence.is_adaptive for sequence in plan.decoding)
        return self.policy.latest if is_joined else self.policy.choose(batch)
