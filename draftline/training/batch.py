"""A pack of answers, laid out on the device.

An anchor is a token that drafting can start from: a prompt's last, or any of its answer's. Step s at anchor a reads
token a + s + 1, and should predict what the target predicts at anchor a + s + 1.
"""

from dataclasses import dataclass

import numpy as np
import torch

from draftline.kernels.records import upload
from draftline.training.data.image_prefixes import ImagePrefix
from draftline.training.data.shards import NO_PREFIX, Answer
from draftline.training.students.attention import Spans


@dataclass(frozen=True, eq=False)
class Batch:
    ids: torch.Tensor
    """[tokens]."""
    positions: torch.Tensor
    """[tokens, 3], for RoPE."""
    prefixes: list[tuple[int, int]]
    """Where each prompt with an image prefix starts, and that prefix's number."""
    lengths: np.ndarray
    anchors: torch.Tensor
    """[anchors]: their indices among the tokens."""
    anchors_after: torch.Tensor
    """[anchors]: how many more the same answer has."""
    spans: list[Spans]
    """For each module."""
    context_tokens: list[torch.Tensor | None]
    """For each module: vanilla MTP's module k never sees a sequence's first k tokens. None is all."""


def lay_out(answers: list[Answer], prefixes: dict[int, ImagePrefix], modules: int, device: torch.device) -> Batch:
    lengths = np.array([len(answer.ids) for answer in answers])
    prompt_lengths = np.array([answer.prompt_length for answer in answers])
    starts = np.cumsum(lengths) - lengths
    offsets = np.arange(lengths.sum()) - starts.repeat(lengths)
    anchors = np.flatnonzero(offsets >= prompt_lengths.repeat(lengths) - 1)
    positions = offsets[:, None].repeat(3, axis=1)
    for start, answer in zip(starts, answers, strict=True):
        given = None if answer.prefix == NO_PREFIX else prefixes[answer.prefix].start.position_ids
        if given is not None:
            own = positions[start : start + len(answer.ids)]
            own += given.max() + 1 - given.shape[1]
            own[: given.shape[1]] = given.T
    return Batch(
        ids=upload(np.concatenate([answer.ids for answer in answers]).clip(min=0), device),
        positions=upload(positions, device),
        prefixes=[
            (int(start), each.prefix) for start, each in zip(starts, answers, strict=True) if each.prefix != NO_PREFIX
        ],
        lengths=lengths,
        anchors=upload(anchors, device, torch.int64),
        anchors_after=upload((lengths.repeat(lengths) - 1 - offsets)[anchors], device),
        spans=[Spans.of(lengths - prompt_lengths + 1, lengths - module, device) for module in range(modules)],
        context_tokens=[
            upload(np.flatnonzero(offsets >= module), device, torch.int64) if module else None
            for module in range(modules)
        ],
    )
