"""The distillation loss, and the score that it serves: tokens per round."""

from collections.abc import Iterable, Iterator

import torch

from draftline.training.students.base import Student, ahead
from draftline.training.target_features import Channels, TargetFeatures
from draftline.training.teacher import Teacher

_LEAST_CHANCE = 0.2
"""Without a floor, a head would never learn what it does not know yet."""


def step_weights(right: torch.Tensor, is_in_answer: torch.Tensor) -> torch.Tensor:
    """The tokens of a round that hang on each draft, given each one's chance of being `right`; steps come first.

    That is the gradient of the expected tokens per round in the log of that chance, as in D-PACE.
    """
    reached = ((_LEAST_CHANCE + (1 - _LEAST_CHANCE) * right) * is_in_answer).cumprod(0)
    return reached.flip(0).cumsum(0).flip(0)


class Objective:
    def __init__(self, student: Student, teacher: Teacher, channels: Channels, token_ids: torch.Tensor) -> None:
        self._student, self._teacher, self._channels, self._token_ids = student, teacher, channels, token_ids
        output = teacher.decoder.output.weight
        rows = output[token_ids].float()
        # No softmax notices the mean embedding, and without it 16-bit logits are finer.
        self._output = (rows - rows.mean(0)).to(output.dtype)
        self._columns = torch.full((len(output),), -1, device=output.device)
        self._columns[token_ids] = torch.arange(len(token_ids), device=output.device)

    def backward(self, target: TargetFeatures, steps: int, temperature: float) -> torch.Tensor:
        """Leaves the gradient of the cross-entropy to the target's distribution on the student's weights.

        At a step's output that gradient is the student's expected output embedding less the teacher's, so no
        logits are kept, and the teacher's half serves every step. Returns the first step's loss on greedy tokens.
        """
        output = self._output
        final = (target.final_states(self._channels) / temperature).to(output.dtype)
        wanted = ahead((final @ output.T).softmax(1) @ output, steps)
        columns = ahead(self._columns[target.choices][:, None], steps)
        with torch.enable_grad():
            outputs = list(self._unroll(target, steps))
        gradients, chances = [], []
        for step, rows in enumerate(outputs, start=1):
            probabilities = (rows @ output.T).softmax(1)
            gradients.append((probabilities @ output).sub_(wanted[step]))
            chances.append(probabilities.gather(1, columns[step].clamp(min=0)))
        right, is_draftable = torch.stack(chances).float(), torch.stack(columns[1:]) >= 0
        is_in_answer = target.batch.anchors_after[:, None] > torch.arange(steps, device=output.device)[:, None, None]
        weights = step_weights(right * is_draftable, is_in_answer) * is_draftable / len(final)
        torch.autograd.backward(outputs, list(map(torch.Tensor.mul_, gradients, weights.to(output.dtype))))
        return -(right[0].clamp(min=1e-9).log() * is_draftable[0] * is_in_answer[0]).mean()

    def tokens_per_round(self, targets: Iterable[TargetFeatures], drafts: int) -> float:
        """Replays the rounds of greedy decoding: each starts where the one before ended."""
        tokens = rounds = 0
        for target in targets:
            choices = ahead(target.choices, drafts)[1:]
            guesses = [self._token_ids[(rows @ self._output.T).argmax(1)] for rows in self._unroll(target, drafts)]
            accepted = (torch.stack(guesses) == torch.stack(choices)).cumprod(0).sum(0).tolist()
            starts = target.batch.spans[0].queries
            # The prompt's pass gives an answer's first token, and its last anchor has nothing left to draft.
            for anchor, end in zip(starts[:-1], starts[1:] - 2, strict=True):
                tokens += int(end - anchor)
                while anchor < end:
                    anchor, rounds = anchor + accepted[anchor] + 1, rounds + 1
        return tokens / rounds

    def _unroll(self, target: TargetFeatures, steps: int) -> Iterator[torch.Tensor]:
        student, batch = self._student, target.batch
        return student.unroll(batch, target.features(), *student.inputs(self._teacher, batch), steps)
