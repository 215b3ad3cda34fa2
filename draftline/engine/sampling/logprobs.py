"""Hands out log-probabilities and logits: the model's own, before any control or sampling."""

import numpy as np

from draftline.engine.output import Update
from draftline.engine.runner.output_download import download
from draftline.engine.sampling.sampler import Sampler
from draftline.engine.scheduling.scheduler import Plan
from draftline.kernels.controls import MAX_TOP_LOG_PROBS
from draftline.rounds.batch_state import BatchState
from draftline.rounds.spec import RoundSpec


class Logprobs:
    """Of one round. Made when it has been launched, and read once it is done."""

    def __init__(self, state: BatchState, sampler: Sampler, plan: Plan, spec: RoundSpec) -> None:
        self._sequences = plan.sequences
        asking = {entry: sequence for entry, sequence in enumerate(plan.sequences) if sequence.is_scored}
        self.entries = range(min(asking), max(asking) + 1)
        """Those whose scores must come with the report."""
        self._logits: dict[int, np.ndarray] = {}
        self._context: dict[int, np.ndarray] = {}
        for entry, sequence in asking.items():
            if sequence.request.returns.generation_logits:
                self._logits[entry] = download(sampler.raw_logits(spec)[entry])
            if sequence.needs_context_logits and spec.strict:
                self._context[entry] = download(sampler.raw_logits(spec)[entry, :1])
            elif sequence.needs_context_logits and spec.scored and entry < len(plan.prefills):
                self._context[entry] = download(state.context_logits[: spec.scored[1] - spec.scored[0]])
        self._paths = download(state.paths) if spec.tree and self._logits else None

    def collect_context(self) -> None:
        for entry, logits in self._context.items():
            self._sequences[entry].context_logits.append(logits)

    def fill(self, entry: int, update: Update, all_scores: np.ndarray) -> None:
        sequence, count = self._sequences[entry], len(update.token_ids)
        returns, scores = sequence.request.returns, all_scores[entry, :count]
        if sequence.context_logits:
            update.context_logits, sequence.context_logits = np.concatenate(sequence.context_logits), []
        if returns.generation_logits:
            nodes = np.arange(count) if self._paths is None else self._paths[entry, :count]
            update.generation_logits = self._logits[entry][nodes]
        if returns.log_probs or returns.top_log_probs:
            update.log_probs = scores[:, 0].tolist()
        if top := returns.top_log_probs:
            values, ids = scores[:, 1 : 1 + top].tolist(), scores[:, 1 + MAX_TOP_LOG_PROBS :][:, :top].tolist()
            update.top_log_probs = [dict(zip(map(int, i), v, strict=True)) for i, v in zip(ids, values, strict=True)]
