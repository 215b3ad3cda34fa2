"""What the benchmark says about the machine that it runs on."""

import os
import statistics

import torch

from scripts.benchmarks.method import seconds


def machine_name() -> str:
    name = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{os.cpu_count()} CPU cores"
    return f"{name}, torch {torch.__version__}"


def copy_bandwidth() -> float:
    """Bytes read plus bytes written, per second."""
    source, destination = torch.rand(2, 2**28, device="cuda" if torch.cuda.is_available() else "cpu")

    def copy() -> None:
        for _ in range(10):
            destination.copy_(source)
        destination[0].item()

    return 20 * source.nbytes / statistics.median(seconds(copy) for _ in range(5))


def used_gib() -> float:
    free, total = torch.cuda.mem_get_info()
    return (total - free) / 2**30
