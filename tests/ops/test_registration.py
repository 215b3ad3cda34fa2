import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from tests.ops import random_calls
from tests.ops.calls import OPS


@pytest.mark.parametrize("name", OPS)
def test_the_schema_declares_what_the_op_writes_and_returns(name):
    call = getattr(random_calls, name)("cpu")
    torch.library.opcheck(call.op, tuple(call.op_arguments().values()), test_utils="test_schema")


@pytest.mark.parametrize("name", OPS)
def test_the_shape_only_twin_agrees_with_the_op(name):
    call = getattr(random_calls, name)("cpu")
    arguments = call.op_arguments().values()
    real = call.op(*arguments) or ()
    with FakeTensorMode() as mode:
        fake = call.op(*(mode.from_tensor(arg) if torch.is_tensor(arg) else arg for arg in arguments)) or ()
    assert [(out.shape, out.dtype) for out in fake] == [(out.shape, out.dtype) for out in real]


def test_a_backend_without_a_kernel_does_not_get_the_reference():
    call = random_calls.accept_greedy("cpu")
    with pytest.raises(RuntimeError, match="needs dense tensors"):
        call.run(logits=call.args["logits"].to_mkldnn())
