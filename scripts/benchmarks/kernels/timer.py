"""Times a function as a CUDA graph."""

import statistics
import time
from collections.abc import Callable
from functools import cache

import torch

GPU = torch.device("cuda", 0)
Work = Callable[[], torch.Tensor]

_capture_stream = cache(torch.cuda.Stream)
_last_graph: torch.cuda.CUDAGraph | None = None
"""Keeps one memory pool alive for all captures."""


def microseconds(work: Work) -> tuple[float, torch.Tensor]:
    """The median of nine replays, and their result."""
    global _last_graph
    work()
    graph, events = torch.cuda.CUDAGraph(), [torch.cuda.Event(enable_timing=True) for _ in range(12)]
    with torch.cuda.stream(_capture_stream()):
        graph.capture_begin(_last_graph.pool() if _last_graph else None)
        result = work()
        graph.capture_end()
    _last_graph = graph
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return 1000 * statistics.median(map(torch.cuda.Event.elapsed_time, events[2:], events[3:])), result.clone()


def rested_microseconds(work: Work) -> float:
    """After a pause each time, since a GPU at its power limit changes its clock from one run to the next."""
    times = []
    for _ in range(3):
        time.sleep(0.05)
        times.append(microseconds(work)[0])
    return statistics.median(times)
