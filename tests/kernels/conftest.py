import pytest
import torch

pytest.importorskip("triton")


@pytest.fixture(params=[torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)], ids=str)
def dtype(request):
    """Triton's interpreter has no bfloat16."""
    torch.manual_seed(0)
    return request.param
