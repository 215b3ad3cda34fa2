"""Beam search, with transformers' scoring and stopping rules.

It stands above the loop: each step asks for the logits after every beam, and the prefix cache makes
beams share whatever they have in common.
"""

import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from draftline.engine.output import FinishReason, PromptScores, Update, Usage
from draftline.engine.request import Request, Returns
from draftline.engine.sequence import Sequence
from draftline.kernels.cpu.logits.controls import banned, penalise


class _Scored(NamedTuple):
    """What a request asks to know of one token. A step's whole logits would take gigabytes over an answer."""

    log_prob: float
    top_log_probs: dict[int, float]
    logits: torch.Tensor | None


@dataclass(frozen=True)
class _Beam:
    tokens: tuple[int, ...] = ()
    score: float = 0.0
    scored: tuple[_Scored, ...] = ()
    """Per token, if the request returns scores."""
    finish_reason: FinishReason | None = None
    end_token: int | None = None


class BeamSearch:
    def __init__(self, whole: Sequence, start: Callable[[Sequence], None]) -> None:
        """`whole` stands for the request and is never scheduled; `start` schedules one step of one beam."""
        self._whole, self._request, self._start = whole, whole.request, start
        self._running, self._finished = [_Beam()], list[_Beam]()
        self._arrived: dict[int, torch.Tensor] = {}
        self._context_logits: np.ndarray | None = None
        self._prompt_scores: PromptScores | None = None

    def ask(self) -> None:
        request, whole = self._request, self._whole
        for place, beam in enumerate(self._running):
            ids = np.append(request.prompt.ids, np.array(beam.tokens, dtype=np.int32))
            of_prompt = Returns() if beam.tokens else request.returns
            returns = dataclasses.replace(of_prompt, log_probs=False, top_log_probs=0, generation_logits=True)
            prompt = dataclasses.replace(request.prompt, ids=ids)
            step = Request(prompt, edits=request.edits, returns=returns, priority=request.priority)
            usage = Usage(arrival_ns=whole.usage.arrival_ns) if beam.tokens else whole.usage
            listener = partial(self._receive, place)
            self._start(
                Sequence(step, 0, listener, 1, frozenset(), whole.block_hashes, usage=usage, adapter=whole.adapter)
            )

    def _receive(self, place: int, update: Update | Exception) -> None:
        if isinstance(update, Exception):
            self._whole.listener(update)
            return
        assert update.generation_logits is not None
        self._arrived[place] = torch.from_numpy(update.generation_logits[0])
        if not self._running[place].tokens:
            self._context_logits, self._prompt_scores = update.context_logits, update.prompt_scores
        if len(self._arrived) == len(self._running):
            self._extend(torch.stack([self._arrived.pop(place) for place in range(len(self._running))]))
            if self._can_improve():
                self._whole.usage.rounds += 1
                self.ask()
            else:
                self._report()

    def _extend(self, logits: torch.Tensor) -> None:
        request, whole, width = self._request, self._whole, self._request.beam_width
        totals = self._process(logits.log_softmax(dim=1)) + torch.tensor([[beam.score] for beam in self._running])
        # Enough candidates that `width` of them go on, however many end here.
        best = totals.flatten().topk(min(max(2, 1 + len(whole.end_ids)) * width, totals.numel()))
        parents, self._running = self._running, []
        for rank, (score, cell) in enumerate(zip(best.values.tolist(), best.indices.tolist(), strict=True)):
            place, token = divmod(cell, logits.shape[1])
            parent = parents[place]
            whole.tokens, whole.end_token = list(parent.tokens), None
            reason = whole.append([token])[1]
            scored = (*parent.scored, self._score(logits[place], token)) if whole.is_scored else ()
            beam = _Beam(tuple(whole.tokens), score, scored, reason, whole.end_token)
            if reason and rank < width:
                self._finished.append(dataclasses.replace(beam, score=self._by_length(score, len(parent.tokens) + 1)))
            elif not reason and len(self._running) < width:
                self._running.append(beam)
        self._finished = sorted(self._finished, key=lambda beam: -beam.score)[: request.beam_width]

    def _score(self, logits: torch.Tensor, token: int) -> _Scored:
        returns, log_probs = self._request.returns, logits.log_softmax(dim=0)
        values, ids = log_probs.topk(returns.top_log_probs)
        top = dict(zip(ids.tolist(), values.tolist(), strict=True))
        return _Scored(float(log_probs[token]), top, logits.clone() if returns.generation_logits else None)

    def _process(self, scores: torch.Tensor) -> torch.Tensor:
        if not (processors := self._whole.processors):
            return scores
        prompt, (bias, penalties, bans) = self._request.prompt.ids, processors
        for own, beam in zip(scores, self._running, strict=True):
            text = np.append(prompt, np.array(beam.tokens, dtype=np.int32))
            if bias is not None:
                own += bias
            if penalties:
                counts = processors.counts(text, len(prompt), len(own))
                own[:] = penalise(own, counts, penalties.repetition, penalties.presence, penalties.frequency)
            if bans is not None:
                latest = np.append(text[::-1], [-1] * bans.shape[1])[: bans.shape[1] - 2]
                own[banned(bans, torch.from_numpy(latest), len(text))] = -torch.inf
        return scores

    def _by_length(self, score: float, length: int) -> float:
        return score / length**self._request.length_penalty

    def _can_improve(self) -> bool:
        if not self._running or len(self._finished) < self._request.beam_width:
            return bool(self._running)
        return self._by_length(self._running[0].score, len(self._running[0].tokens)) > self._finished[-1].score

    def _report(self) -> None:
        returns, usage = self._request.returns, self._whole.usage
        usage.last_token_ns = time.monotonic_ns()
        for index, beam in enumerate(self._finished[: self._request.num_sequences]):
            update = Update(index, list(beam.tokens), usage, beam.finish_reason, context_logits=self._context_logits)
            update.prompt_scores, self._whole.end_token = self._prompt_scores, beam.end_token
            self._whole.note_end(update)
            scored = beam.scored[: len(update.token_ids)]
            if returns.log_probs:
                update.log_probs = [token.log_prob for token in scored]
            if returns.top_log_probs:
                update.top_log_probs = [token.top_log_probs for token in scored]
            if rows := [token.logits for token in scored if token.logits is not None]:
                update.generation_logits = torch.stack(rows).numpy()
            self._whole.listener(update)
