import pytest
import torch

from tests.ops import random_calls
from tests.ops.calls import OPS


def tensor_arguments(call):
    return {key: value for key, value in call.op_arguments().items() if torch.is_tensor(value)}


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (torch.Tensor.double, "must have dtype .*, got float64"),
        (lambda tensor: tensor.unsqueeze(-1), r"must have shape \[.*\], got \[.*, 1\]"),
        (lambda tensor: torch.stack([tensor, tensor], dim=-1)[..., 0], "must be contiguous"),
    ],
    ids=["dtype", "rank", "strides"],
)
def test_every_tensor_is_checked_by_name(device, name, spoil, complaint):
    call = getattr(random_calls, name)(device)
    for key, tensor in tensor_arguments(call).items():
        with pytest.raises(RuntimeError, match=f"{key} {complaint}"):
            call.run(**{key: spoil(tensor)})


@pytest.mark.parametrize(
    ("name", "key", "message"),
    [
        ("accept_greedy", "logits", r"\[14, 20011\], got \[2, 20011\]"),
        ("accept_greedy", "draftTokens", r"\[9\], got \[2\]"),
        ("accept_greedy", "targetTokens", r"\[>=14\], got \[2\]"),
        ("accept_relaxed", "reqSlotIds", r"\[>=5\], got \[2\]"),
        ("accept_relaxed", "topKValue", r"\[3, 4, 4\], got \[2, 4, 4\]"),
        ("update_windows", "targetModelHiddenStates", r"\[19, 24\], got \[2, 24\]"),
        ("update_windows", "mtpPastTokensPtrs", r"\[>=5\], got \[2\]"),
        ("prepare_drafter_inputs", "seqLens", r"\[5\], got \[2\]"),
        ("prepare_drafter_inputs", "returnHiddenStates", r"\[>=16, 24\], got \[2, 24\]"),
        ("extract_tree_tokens", "draftTokensBuffer", r"\[>=5, \d+\], got \[2, \d+\]"),
        ("extract_tree_tokens", "topKList", r"\[9\], got \[2\]"),
    ],
)
def test_a_short_tensor_is_refused(device, name, key, message):
    call = getattr(random_calls, name)(device)
    with pytest.raises(RuntimeError, match=f"{key} must have shape {message}"):
        call.run(**{key: call.op_arguments()[key][:2]})


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("accept_greedy", "numMTPModules", -1),
        ("accept_greedy", "numContextRequest", 6),
        ("accept_greedy", "vocabSize", 0),
        ("accept_relaxed", "relaxedTopK", 0),
        ("update_windows", "batchSize", 2**32 + 5),
        ("prepare_drafter_inputs", "hiddenSize", 0),
        ("extract_tree_tokens", "curDraftIdx", -1),
        ("extract_tree_tokens", "curDraftIdx", random_calls.WIDE_TREE.depth),
    ],
)
def test_a_size_out_of_range_is_refused(device, name, key, value):
    with pytest.raises(RuntimeError, match=f"{key} must be in .*, got {value}"):
        getattr(random_calls, name)(device).run(**{key: value})


def test_hidden_rows_keep_their_dtype(device):
    call = random_calls.prepare_drafter_inputs(device, torch.float16)
    with pytest.raises(RuntimeError, match="returnHiddenStates must have dtype float16, got bfloat16"):
        call.run(returnHiddenStates=call.args["returnHiddenStates"].bfloat16())


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPS)
def test_a_tensor_left_on_the_cpu_is_refused(name):
    call = getattr(random_calls, name)("cuda")
    for key, tensor in tensor_arguments(call).items():
        with pytest.raises(RuntimeError, match="on the same device"):
            call.run(**{key: tensor.cpu()})


BAD_VALUES = [
    ("accept_relaxed", "reqSlotIds", -1, "mtpRelaxedDelta"),
    ("accept_relaxed", "reqSlotIds", 8, "mtpRelaxedDelta"),
    ("update_windows", "seqLens", 2**30, "mtpPastHiddenStatesPtrs"),
    ("update_windows", "seqLens", -3, "mtpPastHiddenStatesPtrs"),
    ("update_windows", "mtpPastTokensPtrs", 0, "mtpPastHiddenStatesPtrs"),
    ("update_windows", "numAcceptedTokens", 5, "mtpPastTokensPtrs"),
    ("prepare_drafter_inputs", "seqLens", -3, "returnHiddenStates"),
    ("prepare_drafter_inputs", "mtpPastHiddenStatesPtrs", 0, "returnHiddenStates"),
    ("extract_tree_tokens", "tokensGatherIdxForDrafterModel", 2**30, "draftTokensBuffer"),
    ("extract_tree_tokens", "topKList", 11, "draftTokensBuffer"),
    ("extract_tree_tokens", "draftTokensIndicesCumsum", 2**30, "draftTokensBuffer"),
    ("extract_tree_tokens", "draftTokensIndicesCumsum", -(2**30), "draftTokensBuffer"),
]


def spoiled_call(device, name, key, value):
    shape = {"prompts": ()} if name in ("update_windows", "prepare_drafter_inputs") else {}
    call = getattr(random_calls, name)(device, **shape)
    return call, {key: torch.full_like(call.op_arguments()[key], value)}


@pytest.mark.parametrize(("name", "key", "value", "output"), BAD_VALUES)
def test_the_reference_refuses_a_value_out_of_range(name, key, value, output):
    call, replaced = spoiled_call("cpu", name, key, value)
    before = call[output]
    with pytest.raises(RuntimeError, match="address is null" if key.endswith("Ptrs") else key):
        call.run(**replaced)
    assert call[output] == before


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "key", "value", "output"), BAD_VALUES)
def test_the_kernel_skips_a_value_out_of_range(name, key, value, output):
    call, replaced = spoiled_call("cuda", name, key, value)
    before = call[output]
    call.run(**replaced)
    assert call[output] == before
