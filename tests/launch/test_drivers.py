"""Hosts whose GPU torch cannot use, with a stand-in for the driver's library."""

from types import SimpleNamespace

import pytest
import torch

from draftline import devices
from draftline.config import Settings
from draftline.errors import SetupError

NO_DEVICE, MISMATCH = 100, 803


@pytest.fixture
def host(monkeypatch):
    def set_up(driver_cuda, status=0, torch_cuda="13.0"):
        def get_version(pointer):
            pointer._obj.value = driver_cuda

        driver = SimpleNamespace(cuInit=lambda _: status, cuDriverGetVersion=get_version)
        monkeypatch.setattr(devices.ctypes, "CDLL", lambda _: driver)
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # It counts through NVML, which any driver has.
        devices._has_gpu.cache_clear()

    yield set_up
    devices._has_gpu.cache_clear()


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_an_old_driver_is_an_error_that_names_the_one_needed(host, device):
    host(12040)
    with pytest.raises(SetupError, match=r"driver is too old: it supports CUDA 12\.4.* driver 580 or newer"):
        devices.target_device(Settings(target_device=device))
    assert devices.target_device(Settings(target_device="cpu")).type == "cpu"


def test_a_half_updated_driver_is_an_error_too(host):
    host(13000, MISMATCH)
    with pytest.raises(SetupError, match="does not match its kernel module"):
        devices.target_device(Settings())


def test_a_driver_without_a_gpu_leaves_the_cpu(host):
    host(12040, NO_DEVICE)
    assert devices.target_device(Settings()).type == "cpu"


def test_a_torch_for_cpus_beside_a_gpu_is_warned_of(host, caplog):
    host(13000, torch_cuda=None)
    assert devices.target_device(Settings()).type == "cpu"
    assert "built for CPUs" in caplog.text
