import os
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():
    # The GPU kernels then run in Triton's interpreter. It must be chosen before anything imports Triton.
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_collection_modifyitems(items):
    if torch.cuda.is_available():
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session")
def shared():
    """The folder of data sets and test vectors beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("needs ../shared")
    return folder


@pytest.fixture(scope="session")
def gateway_server(tmp_path_factory):
    from tests.support.gateway_server import gateway_server  # Runs that start no server skip its imports.

    with gateway_server(tmp_path_factory.mktemp("noisy-draft")) as server:
        yield server
