import os
from pathlib import Path

import pytest

# Triton's interpreter multiplies through NumPy, whose AVX-512 kernels order a sum by the operands' strides.
os.environ.setdefault("OPENBLAS_CORETYPE", "Haswell")

import torch

if not torch.cuda.is_available():
    # The GPU kernels then run in Triton's interpreter. It must be chosen before anything imports Triton.
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # Threads that spin would take the other worker's core.

COSTLY_FIXTURES = ("shared_server", "gateway_server", "engines", "train")


def pytest_addoption(parser):
    parser.addoption("--portable-clusters", action="store_true", help="no clusters of over 8 blocks, for synccheck")


def pytest_configure(config):
    if config.getoption("--portable-clusters"):
        from draftline.kernels.gpu.attention import hopper

        hopper._CLUSTERS = (8,)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        # One worker takes all the tests of a costly fixture, or else of a file, so that little is built twice.
        group = next((name for name in COSTLY_FIXTURES if name in item.fixturenames), item.nodeid.partition("::")[0])
        item.add_marker(pytest.mark.xdist_group(group))
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session")
def shared():
    """The folder of data sets and test vectors beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("needs ../shared")
    return folder


@pytest.fixture(scope="session")
def gateway_adapters(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="session")
def gateway_server(tmp_path_factory, gateway_adapters):
    from tests.support.gateway_server import gateway_server  # Runs that start no server skip its imports.

    with gateway_server(tmp_path_factory.mktemp("noisy-draft"), gateway_adapters) as server:
        yield server
