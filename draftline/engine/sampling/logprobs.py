"""Log-probabilities and logits for the requests that ask: the model's own, before any control or sampling."""

import numpy as np
import torch

from draftline.engine.output import Update
from draftline.engine.sequence import Sequence
from draftline.rounds.batch_state import BatchState
from draftline.rounds.spec import RoundSpec


def download(tensor: torch.Tensor) -> np.ndarray:
    """The array is filled once the work queued so far is done."""
    host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
    return host.copy_(tensor, non_blocking=True).numpy()


class Logprobs:
    """Of one sequence in one round. Made before the logits are changed, completed once tokens are chosen."""

    def __init__(self, state: BatchState, spec: RoundSpec, place: int, sequence: Sequence) -> None:
        self._state, self._spec, self._place, self._sequence = state, spec, place, sequence
        self._logits = state.logits[spec.logits_of(place)].clone()
        self._found: dict[str, np.ndarray] = {}
        if spec.scored == place:
            self._found["context"] = download(state.context_logits[: spec.chunks[place].length])
        elif spec.strict and sequence.request.returns.context_logits:
            self._found["context"] = download(self._logits[:1])

    def complete(self) -> None:
        state, spec, logits, returns = self._state, self._spec, self._logits, self._sequence.request.returns
        if spec.tree and self._place >= len(spec.chunks):
            logits = logits[state.paths[self._place - len(spec.chunks), : state.index(spec).ancestors.shape[1]]]
        if returns.generation_logits:
            self._found["logits"] = download(logits)
        if returns.log_probs or returns.top_log_probs:
            log_probs = logits.log_softmax(dim=1)
            tokens = state.report[self._place, 2 : 2 + len(logits), None].long()
            self._found["chosen"] = download(log_probs.gather(1, tokens)[:, 0])
            self._found["top"], self._found["top ids"] = map(download, log_probs.topk(returns.top_log_probs))

    def collect_context(self) -> None:
        if "context" in self._found:
            self._sequence.context_logits.append(self._found["context"])

    def fill(self, update: Update) -> None:
        found, count, sequence = self._found, len(update.token_ids), self._sequence
        if sequence.context_logits:
            update.context_logits, sequence.context_logits = np.concatenate(sequence.context_logits), []
        if "logits" in found:
            update.generation_logits = found["logits"][:count].copy()
        if "chosen" in found:
            update.log_probs = found["chosen"][:count].tolist()
        if sequence.request.returns.top_log_probs:
            tops = zip(found["top ids"][:count].tolist(), found["top"][:count].tolist(), strict=True)
            update.top_log_probs = [dict(zip(ids, values, strict=True)) for ids, values in tops]
