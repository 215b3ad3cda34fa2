"""Times each CUDA op against its PyTorch reference."""

import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import draftline_ops
from draftline_ops import reference
from draftline_ops.tree import DraftTree

DRAFTS = 3
HIDDEN = 4096
TOP_K = 10
SECONDS_PER_TIMING = 0.03
CALLS_PER_GRAPH = 20


@dataclass(frozen=True)
class Workload:
    op: str
    shape: str
    args: tuple[Any, ...]
    # The tensors behind raw addresses in `args`, held so that they outlive the timing.
    windows: tuple[torch.Tensor, ...] = ()


def measure_ops() -> list[dict[str, Any]]:
    """Microseconds per call: the kernel and the reference from Python, and the kernel in a CUDA graph."""
    draftline_ops.load_cuda_library()
    results = []
    with torch.inference_mode():
        for workload in _workloads():
            kernel = partial(getattr(draftline_ops, workload.op), *workload.args)
            kernel_us = _time_calls(kernel)
            reference_us = _time_calls(partial(getattr(reference, workload.op), *workload.args))
            results.append(
                {
                    "op": workload.op,
                    "shape": workload.shape,
                    "kernel_us": round(kernel_us, 2),
                    "kernel_in_graph_us": round(_time_in_graph(kernel), 2),
                    "reference_us": round(reference_us, 2),
                    "speedup": round(reference_us / kernel_us, 1),
                }
            )
    return results


def _time_calls(call: Callable[[], object]) -> float:
    def mean_seconds(repeats: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / repeats

    call()
    return 1e6 * mean_seconds(max(3, int(SECONDS_PER_TIMING / mean_seconds(3))))


def _time_in_graph(call: Callable[[], object]) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(CALLS_PER_GRAPH):
            call()
    return _time_calls(graph.replay) / CALLS_PER_GRAPH


def _workloads() -> Iterator[Workload]:
    yield _greedy(batch=1, drafts=0, vocab=49_280)
    yield _greedy(batch=1, drafts=5, vocab=152_064)
    yield _greedy(batch=64, drafts=DRAFTS, vocab=152_064)
    for batch in (1, 64):
        yield _relaxed(batch)
    yield from _windows("one 2048-row prompt", lengths=[2048], num_context=1)
    yield from _windows("batch 64", lengths=[DRAFTS + 1] * 64, num_context=0)
    for batch in (1, 64):
        yield _tree_level(batch)


def _int32(values: Any) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def _tokens(*shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
    return torch.randint(1000, shape, dtype=dtype, device="cuda")


def _greedy(batch: int, drafts: int, vocab: int) -> Workload:
    logits = torch.randn(batch * (drafts + 1), vocab, device="cuda")
    args = (logits, _tokens(batch * drafts), _tokens(len(logits)), drafts, batch, 0, vocab)
    return Workload("accept_greedy", f"batch {batch}, {drafts} drafts, vocabulary {vocab}", args)


def _relaxed(batch: int) -> Workload:
    values, ids = torch.randn(batch, DRAFTS + 1, 1000, device="cuda").softmax(dim=-1).topk(TOP_K)
    slots, deltas = _int32(range(batch)), torch.full((batch,), 0.6, device="cuda")
    tensors = (slots, values, ids, ids[:, :-1, 1].int(), deltas, _tokens(batch), _tokens(batch, DRAFTS + 1))
    args = (*tensors, DRAFTS, batch, 0, TOP_K, 0.6, 1000, 1001)
    return Workload("accept_relaxed", f"batch {batch}, {DRAFTS} drafts, top {TOP_K}", args)


def _windows(label: str, lengths: list[int], num_context: int) -> Iterator[Workload]:
    batch, shape = len(lengths), f"{label}, window {DRAFTS}, hidden {HIDDEN}"
    ids, seq_lens, counts = _tokens(sum(lengths)), _int32(lengths), _int32([1] * batch)
    hidden = torch.randn(len(ids), HIDDEN, dtype=torch.bfloat16, device="cuda")
    windows = (hidden.new_zeros(batch, DRAFTS, HIDDEN), _tokens(batch, DRAFTS))
    addresses = [torch.tensor([window.data_ptr() for window in stack], device="cuda") for stack in windows]
    sizes = (DRAFTS, batch, num_context, HIDDEN)
    yield Workload("update_windows", shape, (ids, seq_lens, hidden, *addresses, counts, *sizes), windows)
    accepted, outputs = _tokens(batch, DRAFTS + 1), (torch.empty_like(ids), torch.empty_like(hidden))
    args = (ids, seq_lens, *addresses, hidden, accepted, counts, *outputs, *sizes)
    yield Workload("prepare_drafter_inputs", shape, args, windows)


def _tree_level(batch: int) -> Workload:
    tree = DraftTree.from_choices([[a] for a in range(4)] + [[a, b] for a in range(4) for b in range(4 - a)])
    new_tokens = _tokens(batch, tree.size + 1, tree.max_top_k, dtype=torch.int64)
    tree_tokens = _tokens(batch, tree.size + 1, dtype=torch.int64)
    tables = (_int32(tree.gather[1]), _int32(tree.top_k[1]), _int32(tree.cumsum))
    args = (new_tokens, tree_tokens, *tables, 1, batch, tree.depth, tree.size, tree.max_top_k)
    return Workload("extract_tree_tokens", f"batch {batch}, {tree.size} nodes", args)


if __name__ == "__main__":
    print(json.dumps(measure_ops(), indent=2))
