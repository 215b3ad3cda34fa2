"""Hands out log-probabilities and logits: the model's own, before any control or sampling."""

import numpy as np
import torch

from draftline.engine.output import PromptScores, Update
from draftline.engine.runner.output_download import download
from draftline.engine.sampling.sampler import Sampler
from draftline.engine.scheduling.scheduler import Plan
from draftline.kernels.controls import MAX_TOP_LOG_PROBS
from draftline.kernels.records import upload
from draftline.prompts.prompt import NO_ID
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
        self._prompt_scores: dict[int, PromptScores] = {}
        for entry, sequence in asking.items():
            returns = sequence.request.returns
            if returns.generation_logits:
                self._logits[entry] = download(sampler.raw_logits(spec)[entry])
            if sequence.needs_context_logits and spec.strict and returns.context_logits:
                self._context[entry] = download(sampler.raw_logits(spec)[entry, :1])
            elif sequence.needs_context_logits and spec.scored and entry < len(plan.prefills):
                _, start, end = plan.prefills[entry]
                if returns.context_logits:
                    self._context[entry] = download(state.context_logits[: end - start])
                if returns.prompt_log_probs is not None and len(ids := sequence.prefill_ids[start + 1 : end + 1]):
                    self._prompt_scores[entry] = _score(state.context_logits[: len(ids)], ids, returns.prompt_log_probs)
        self._paths = download(state.paths) if spec.tree and self._logits else None

    def collect_context(self) -> None:
        for entry, logits in self._context.items():
            self._sequences[entry].context_logits.append(logits)
        for entry, scores in self._prompt_scores.items():
            if (chunks := self._sequences[entry].prompt_scores) is not None:
                chunks.append(PromptScores(*map(np.array, scores)))  # Copied, since pinned memory is scarce.

    def fill(self, entry: int, update: Update, all_scores: np.ndarray) -> None:
        sequence, count = self._sequences[entry], len(update.token_ids)
        returns, scores = sequence.request.returns, all_scores[entry, :count]
        if sequence.context_logits:
            update.context_logits, sequence.context_logits = np.concatenate(sequence.context_logits), []
        if (chunks := sequence.prompt_scores) is not None:
            update.prompt_scores = _joined(chunks, sequence.prefill_ids[0], returns.prompt_log_probs or 0)
            sequence.prompt_scores = None
        if returns.generation_logits:
            nodes = np.arange(count) if self._paths is None else self._paths[entry, :count]
            update.generation_logits = self._logits[entry][nodes]
        if returns.log_probs or returns.top_log_probs:
            update.log_probs = scores[:, 0].tolist()
        if top := returns.top_log_probs:
            values, ids = scores[:, 1 : 1 + top].tolist(), scores[:, 1 + MAX_TOP_LOG_PROBS :][:, :top].tolist()
            update.top_log_probs = [dict(zip(map(int, i), v, strict=True)) for i, v in zip(ids, values, strict=True)]


def _score(logits: torch.Tensor, next_ids: np.ndarray, top: int) -> PromptScores:
    """On the device, so that only the scores travel. One softmax gives them all, so a greedy token equals the best."""
    own, log_probs = upload(next_ids, logits.device, torch.int64)[:, None], logits.log_softmax(dim=1)
    ids = torch.cat([own, log_probs.topk(top).indices], dim=1)
    values = log_probs.gather(1, ids.clamp(min=0))
    ranks = (log_probs > values[:, :1]).sum(dim=1, dtype=torch.int32) + 1
    return PromptScores(download(ids.int()), download(values), download(ranks))


def _joined(chunks: list[PromptScores], first_id: int, top: int) -> PromptScores:
    first_ids = np.array([[first_id, *[NO_ID] * top]], np.int32)
    first = PromptScores(first_ids, np.full(first_ids.shape, np.nan, np.float32), np.zeros(1, np.int32))
    ids, log_probs, ranks = (np.concatenate(parts) for parts in zip(first, *chunks, strict=True))
    has_no_id = ids[:, 0] == NO_ID
    log_probs[has_no_id, 0], ranks[has_no_id] = np.nan, 0
    return PromptScores(ids, log_probs, ranks)
