"""Small cases with their answers written out, on each device."""

from math import inf, nan

import pytest
import torch

import draftline_ops
from tests.ops import random_calls
from tests.ops.calls import Call


def argmax(logits):
    rows, vocab = logits.shape
    tokens = torch.empty(rows, dtype=torch.int32, device=logits.device)
    accepted, counts = draftline_ops.accept_greedy(logits, tokens[:0], tokens, 0, rows, 0, vocab)
    assert accepted[:, 0].tolist() == tokens.tolist()
    assert counts.tolist() == [1] * rows
    return tokens.tolist()


def test_greedy_stops_at_the_first_wrong_or_padded_draft(device):
    best = [6, 2, 3, 4, 5, 0, 9, 8, 7, 7, 7]
    call = Call.from_lists(
        "accept_greedy",
        device,
        logits=torch.eye(10)[[*best, 2, 4]].tolist(),
        draftTokens=[2, 3, 4, 9, 8, -1, 3, 2],
        targetTokens=[-5] * 14,
        numMTPModules=2,
        batchSize=5,
        numContextRequest=1,
        vocabSize=10,
    )
    accepted, counts = call.run()
    assert accepted.tolist() == [[6, 1, 1], [2, 3, 4], [5, 1, 1], [8, 7, 1], [7, 1, 1]]
    assert counts.tolist() == [1, 3, 1, 2, 1]
    assert call["targetTokens"] == [*best, 2, 4, -5]


@pytest.mark.parametrize("vocab", [7, 70_001])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_argmax_of_ties_infinities_and_nan(device, dtype, vocab):
    logits = torch.full((7, vocab), -inf, dtype=dtype)
    logits[1, [3, -1]] = -2.0
    logits[2, 2], logits[2, -2] = -0.0, 0.0
    logits[3, 1], logits[3, -1] = 60_000.0, inf
    logits[4, 0], logits[4, 5] = -3.0, -1.0
    logits[5] = nan
    logits[6, 1], logits[6, 4], logits[6, -1] = inf, nan, nan
    assert argmax(logits.to(device)) == [0, 3, 2, vocab - 1, 5, 0, 4]


def test_argmax_ignores_the_padding_around_a_slice_of_columns(device):
    padded = torch.zeros(3, 50, device=device)
    padded[:, :3] = padded[:, 44:] = 9
    padded[0, 3] = padded[1, 20] = padded[2, 43] = 1
    assert argmax(padded[:, 3:44]) == [0, 17, 40]


def relaxed_call(device, **changes):
    args = {
        "reqSlotIds": [3, 0, 1],
        "topKValue": [[[0.5, 0.375, 0.125], [0.625, 0.25, 0.125], [0.875, 0.0625, 0.0625]]] * 2,
        "topKIndices": [[[10, 11, 12], [20, 21, 22], [30, 31, 32]]] * 2,
        "draftTokens": [[11, 21], [11, 21]],
        "mtpRelaxedDelta": [0.125, 0.375, 0.75, 0.0],
        "numAcceptedTokens": [1, 0, 0],
        "acceptedTokens": [[40, 11, -1], [-1, -1, -1], [-1, -1, -1]],
        "numMTPModules": 2,
        "batchSize": 3,
        "numContextRequest": 1,
        "relaxedTopK": 3,
        "relaxedDelta": 0.5,
        "beginThinkingTokens": 98,
        "endThinkingTokens": 99,
    }
    return Call.from_lists("accept_relaxed", device, **(args | changes))


@pytest.mark.parametrize("slot_dtype", [torch.int32, torch.int64])
def test_relaxed_uses_each_slots_own_delta(device, slot_dtype):
    call = relaxed_call(device, reqSlotIds=torch.tensor([3, 0, 1], dtype=slot_dtype, device=device))
    accepted, counts = call.run()
    assert accepted.tolist() == call["acceptedTokens"] == [[40, 11, -1], [11, 20, -1], [11, 21, 30]]
    assert counts.tolist() == call["numAcceptedTokens"] == [1, 2, 3]
    assert call["mtpRelaxedDelta"] == [0.125, 0.375, 0.75, 0.0]


@pytest.mark.parametrize(
    ("begin", "end", "deltas"),
    [
        (11, 30, [0.5, 0.0, 0.75, 0.0]),
        (30, 11, [0.0, 0.5, 0.75, 0.0]),
        (11, 11, [0.0, 0.0, 0.75, 0.0]),
        (40, 99, [0.125, 0.375, 0.75, 0.5]),
    ],
)
def test_the_last_emitted_marker_sets_the_next_rounds_delta(device, begin, end, deltas):
    call = relaxed_call(device, beginThinkingTokens=begin, endThinkingTokens=end)
    call.run()
    assert call["mtpRelaxedDelta"] == deltas
    assert call["numAcceptedTokens"] == [1, 2, 3]


def rows_of(tokens):
    return [[token, token + 0.5, -token] for token in tokens]


def test_a_round_through_both_window_ops(device):
    tokens = [5, 11, 12, 13, 14, 21, 22, 23, 24, 31, 32, 33, 34]
    windows = [[0, 0, 0], [0, 0, 0], [17, 18, 19], [27, 28, 29]]
    update = Call.from_lists(
        "update_windows",
        device,
        inputIds=tokens,
        seqLens=[1, 4, 4, 4],
        targetModelHiddenStates=rows_of(tokens),
        mtpPastHiddenStatesPtrs=[rows_of(window) for window in windows],
        mtpPastTokensPtrs=windows,
        numAcceptedTokens=[1, 1, 1, 4],
        numMTPModules=3,
        batchSize=4,
        numContextRequest=2,
        hiddenSize=3,
    )
    update.run()
    windows = [[0, 0, 5], [12, 13, 14], [18, 19, 21], [32, 33, 34]]
    assert update["mtpPastTokensPtrs"] == windows
    assert update["mtpPastHiddenStatesPtrs"] == [rows_of(window) for window in windows]

    prepare = Call.from_lists(
        "prepare_drafter_inputs",
        device,
        **update.args,
        hiddenStates=rows_of(tokens),
        acceptedTokens=[[6, 1, 1, 1], [15, 1, 1, 1], [70, 1, 1, 1], [32, 33, 34, 80]],
        returnInputIds=[-4] * 12,
        returnHiddenStates=rows_of([-4] * 12),
    )
    ids, hidden = prepare.run()
    assert ids.tolist() == [6, 12, 13, 14, 15, 19, 21, 70, 33, 34, 80, -4]
    assert hidden.tolist() == rows_of([5, 11, 12, 13, 14, 18, 19, 21, 32, 33, 34, -4])


def test_a_tree_level_takes_each_parents_best_children(device):
    unread = [-1, -1, -1]
    call = Call.from_lists(
        "extract_tree_tokens",
        device,
        newDraftTokens=[[[10, 11, 12], unread, [30, 31, 32], *[unread] * 4]],
        draftTokensBuffer=[[1, 2, 3, 0, 0, 0, 0], [9] * 7],
        tokensGatherIdxForDrafterModel=[0, 2],
        topKList=[1, 2],
        draftTokensIndicesCumsum=[0, 3, 6],
        curDraftIdx=1,
        batchSize=1,
        maxDraftLen=2,
        maxTotalDraftTokens=6,
        maxTopK=3,
    )
    assert call.run() is None
    assert call["draftTokensBuffer"] == [[1, 2, 3, 10, 30, 31, 0], [9] * 7]


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("accept_greedy", {"context": 0}),
        ("accept_relaxed", {"context": 0}),
        ("update_windows", {"prompts": ()}),
        ("prepare_drafter_inputs", {"prompts": ()}),
        ("extract_tree_tokens", {}),
    ],
)
def test_an_empty_batch_changes_nothing(device, name, shape):
    call = getattr(random_calls, name)(device, batch=0, **shape)
    before = call.clone()
    call.run()
    assert all(call[key] == before[key] for key in call.tensors)
