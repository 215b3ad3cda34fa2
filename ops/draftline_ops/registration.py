"""Declares the ops under torch.ops.trtllm and gives each its CPU, shape-only and first-CUDA-call forms."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from draftline_ops import reference
from draftline_ops.loader import load_cuda_library

# Registrations last as long as this object does.
_library = torch.library.Library("trtllm", "FRAGMENT")


def _define(schema: str, on_cpu: Callable[..., Any], shape_only: Callable[..., Any]) -> Any:
    name = _library.define(schema)
    op = getattr(torch.ops.trtllm, name).default
    _library.impl(name, on_cpu, "CPU")
    # Serves every device without a kernel of its own, which includes CUDA until the library loads.
    _library.impl(name, partial(_load_and_retry, op), "CompositeExplicitAutograd")
    torch.library.register_fake(op, shape_only, lib=_library)
    return op


def _load_and_retry(op: Callable[..., Any], *args: Any) -> Any:
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    if not all(tensor.is_cuda and tensor.layout == torch.strided for tensor in tensors):
        raise RuntimeError(f"{op} needs dense tensors on the same device, a CPU or a CUDA GPU")
    load_cuda_library()
    return op(*args)


def _accept_greedy_shapes(
    logits: Tensor, draft_tokens: Tensor, target_tokens: Tensor, num_drafts: int, batch_size: int, *_: int
) -> tuple[Tensor, Tensor]:
    return target_tokens.new_empty(batch_size, num_drafts + 1), target_tokens.new_empty(batch_size)


def _returns_arguments(first: int, second: int) -> Callable[..., tuple[Tensor, Tensor]]:
    return lambda *args: (args[first], args[second])


accept_greedy: Callable[[Tensor, Tensor, Tensor, int, int, int, int], tuple[Tensor, Tensor]] = _define(
    "mtp_sampling_and_accepted_draft_tokens_op(Tensor logits, Tensor draftTokens, Tensor(a!) targetTokens, "
    "int numMTPModules, int batchSize, int numContextRequest, int vocabSize) -> (Tensor, Tensor)",
    reference.accept_greedy,
    _accept_greedy_shapes,
)

accept_relaxed: Callable[
    [Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, int, int, int, int, float, int, int],
    tuple[Tensor, Tensor],
] = _define(
    "mtp_relaxed_acceptance_op(Tensor reqSlotIds, Tensor topKValue, Tensor topKIndices, Tensor draftTokens, "
    "Tensor(a!) mtpRelaxedDelta, Tensor(b!) numAcceptedTokens, Tensor(c!) acceptedTokens, "
    "int numMTPModules, int batchSize, int numContextRequest, int relaxedTopK, float relaxedDelta, "
    "int beginThinkingTokens, int endThinkingTokens) -> (Tensor(c!), Tensor(b!))",
    reference.accept_relaxed,
    _returns_arguments(6, 5),
)

update_windows: Callable[
    [Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, int, int, int, int], tuple[Tensor, Tensor]
] = _define(
    "mtp_update_hidden_states_op(Tensor inputIds, Tensor seqLens, Tensor targetModelHiddenStates, "
    "Tensor(a!) mtpPastHiddenStatesPtrs, Tensor(b!) mtpPastTokensPtrs, Tensor numAcceptedTokens, "
    "int numMTPModules, int batchSize, int numContextRequest, int hiddenSize) -> (Tensor(a!), Tensor(b!))",
    reference.update_windows,
    _returns_arguments(3, 4),
)

prepare_drafter_inputs: Callable[
    [Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, int, int, int, int],
    tuple[Tensor, Tensor],
] = _define(
    "mtp_prepare_drafter_inputs_op(Tensor inputIds, Tensor seqLens, Tensor mtpPastHiddenStatesPtrs, "
    "Tensor mtpPastTokensPtrs, Tensor hiddenStates, Tensor acceptedTokens, Tensor numAcceptedTokens, "
    "Tensor(a!) returnInputIds, Tensor(b!) returnHiddenStates, "
    "int numMTPModules, int batchSize, int numContextRequest, int hiddenSize) -> (Tensor(a!), Tensor(b!))",
    reference.prepare_drafter_inputs,
    _returns_arguments(7, 8),
)

extract_tree_tokens: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, int, int, int, int, int], None] = _define(
    "extract_real_draft_tokens_op(Tensor newDraftTokens, Tensor(a!) draftTokensBuffer, "
    "Tensor tokensGatherIdxForDrafterModel, Tensor topKList, Tensor draftTokensIndicesCumsum, "
    "int curDraftIdx, int batchSize, int maxDraftLen, int maxTotalDraftTokens, int maxTopK) -> ()",
    reference.extract_tree_tokens,
    lambda *args: None,
)
