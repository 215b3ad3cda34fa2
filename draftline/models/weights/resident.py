"""Keeps the weights that stay on a GPU apart from the copies that loading makes and drops.

PyTorch cuts a new tensor out of any cached block that is large enough, and can then never give that block back. Among
the copies, each layer's weights would strand what is left of a block, which is too small for the next layer's copy.
Each stream has blocks of its own, so weights are allocated on one that does nothing else.
"""

from functools import cache
from typing import Any, TypeVar, cast

import torch

Record = TypeVar("Record")


def resident(record: Record) -> Record:
    """A copy of a tensor, or of nested tuples of them. What is not on a GPU stays as it is."""
    if isinstance(record, tuple):
        make: Any = getattr(record, "_make", tuple)
        return cast(Record, make(map(resident, record)))
    if not (isinstance(record, torch.Tensor) and record.is_cuda):
        return record
    with torch.cuda.stream(_stream(record.device)):
        copy = torch.empty_like(record)
    return cast(Record, copy.copy_(record))


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """PyTorch hands out the streams of one priority in turn, and nothing else asks for this one."""
    return torch.cuda.Stream(device, priority=-2)
