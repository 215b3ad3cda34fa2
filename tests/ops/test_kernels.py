"""Each CUDA kernel against its reference."""

import pytest
import torch

from tests.ops import random_calls
from tests.ops.calls import OPS, assert_matches_reference

pytestmark = pytest.mark.gpu

every_dtype = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def check(call):
    before = call.clone()
    assert_matches_reference(call, call.run(), before)


@every_dtype
@pytest.mark.parametrize(
    ("batch", "context", "drafts", "vocab"),
    [
        (1, 0, 0, 16_384),
        (6, 6, 0, 30_001),
        (1, 0, 0, 152_064),
        (1, 0, 5, 152_064),
        (3, 3, 4, 49_280),
        (9, 4, 8, 50_257),
        (4, 1, 300, 10),
        (7, 2, 2, 1),
        (256, 0, 0, 49_153),
        (256, 7, 5, 4_099),
        (600, 0, 0, 5_003),
    ],
)
def test_accept_greedy(dtype, batch, context, drafts, vocab):
    check(random_calls.accept_greedy("cuda", dtype, batch, context, drafts, vocab))


def test_accept_greedy_at_the_largest_batch_and_vocabulary():
    check(random_calls.accept_greedy("cuda", torch.bfloat16, 256, 128, 2, 152_064))


@every_dtype
@pytest.mark.parametrize("vocab", [3, 37])
def test_accept_greedy_finds_every_id_at_every_alignment(dtype, vocab):
    for offset in range(8):
        call = random_calls.accept_greedy("cuda", dtype, vocab, vocab, 0, vocab)
        logits = torch.full((vocab, 48), 2.0, dtype=dtype, device="cuda")[:, offset : offset + vocab]
        accepted, _ = call.run(logits=logits.copy_(torch.eye(vocab)))
        assert accepted.flatten().tolist() == list(range(vocab))


@every_dtype
@pytest.mark.parametrize(
    ("batch", "context", "drafts", "top_k", "slots"),
    [
        (256, 40, 3, 10, torch.int64),
        (64, 0, 70, 2, torch.int32),
        (9, 9, 2, 3, torch.int32),
        (9, 2, 0, 1, torch.int64),
    ],
)
def test_accept_relaxed(dtype, batch, context, drafts, top_k, slots):
    check(random_calls.accept_relaxed("cuda", dtype, batch, context, drafts, top_k, slots))


@every_dtype
@pytest.mark.parametrize("name", ["update_windows", "prepare_drafter_inputs"])
@pytest.mark.parametrize(
    ("batch", "prompts", "drafts", "hidden"),
    [
        (1, (), 1, 960),
        (3, (2048,), 3, 960),
        (4, (1, 2, 4, 5), 4, 7),
        (35, (3, 1), 8, 1_027),
        (2, (2,), 2, 40_000),
        (4, (3,), 0, 16),
    ],
)
def test_window_ops(name, dtype, batch, prompts, drafts, hidden):
    check(getattr(random_calls, name)("cuda", dtype, batch, prompts, drafts, hidden))


@pytest.mark.parametrize("name", ["update_windows", "prepare_drafter_inputs"])
def test_window_ops_at_the_largest_batch(name):
    check(getattr(random_calls, name)("cuda", torch.bfloat16, 256, range(1, 41), 3, 64))


@pytest.mark.parametrize("name", ["update_windows", "prepare_drafter_inputs"])
def test_window_ops_with_windows_off_a_vector_boundary(name):
    call = getattr(random_calls, name)("cuda", torch.float16, hidden=64)
    windows = call.args["mtpPastHiddenStatesPtrs"]
    shifted = windows.new_empty(windows.numel() + 1)[1:].view_as(windows)
    call.args["mtpPastHiddenStatesPtrs"] = shifted.copy_(windows)
    check(call)


@pytest.mark.parametrize("batch", [1, 256])
@pytest.mark.parametrize("step", range(random_calls.WIDE_TREE.depth))
def test_extract_tree_tokens(batch, step):
    check(random_calls.extract_tree_tokens("cuda", batch, step))


@pytest.mark.parametrize("name", OPS)
def test_runs_on_the_current_stream(name):
    call, fresh = getattr(random_calls, name)("cuda"), getattr(random_calls, name)("cuda")
    arguments = call.op_arguments().values()
    call.op(*arguments)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on any other stream would run during the delay, and see the old inputs.
        torch.cuda._sleep(5_000_000)
        for key, tensor in call.tensors.items():
            tensor.copy_(fresh.args[key])
        returned = call.op(*arguments)
    torch.cuda.synchronize()
    assert_matches_reference(call, returned, fresh)


@pytest.mark.parametrize("name", OPS)
@torch.inference_mode()  # While a graph captured in this mode lives, no capture outside it can begin.
def test_a_captured_graph_replays_on_new_inputs(name):
    call = getattr(random_calls, name)("cuda")
    arguments = call.op_arguments().values()
    call.op(*arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        returned = call.op(*arguments)
    for _ in range(2):
        fresh = getattr(random_calls, name)("cuda")
        for key, tensor in call.tensors.items():
            tensor.copy_(fresh.args[key])
        graph.replay()
        assert_matches_reference(call, returned, fresh)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("name", OPS)
def test_runs_on_a_gpu_that_is_not_current(name):
    check(getattr(random_calls, name)("cuda:1"))
    assert torch.cuda.current_device() == 0
