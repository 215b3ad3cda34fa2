"""The memory of a tritonserver on this machine and of its models' processes."""

import re
import struct
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from draftline.errors import SetupError

_MIB = 2**20
_POOL_HEADER = struct.Struct("40x2Q")


@dataclass(frozen=True)
class Footprint:
    memory_mib: float
    shared_memory_mib: float
    gpu_memory_mib: float | None = None
    held_shared_mib: float = 0
    """The part of the shared memory that is allocated. The rest is room left by the largest load so far."""


class ServerProcesses:
    def __init__(self, grpc_port: int, process_id: int | None) -> None:
        flag = f"--grpc-port={grpc_port}"
        leaders = (
            process.pid
            for process in psutil.process_iter(["cmdline"])
            if flag in (words := process.info["cmdline"] or []) and words[0].endswith("tritonserver")
        )
        if (leader := process_id or next(leaders, None)) is None:
            raise SetupError(f"found no tritonserver that was started with {flag}; give its --pid")
        with _readable():
            self._processes = [psutil.Process(leader), *psutil.Process(leader).children()]

    def footprint(self) -> Footprint:
        with _readable():
            memory = sum(map(_own_bytes, self._processes))
            # psutil leaves out a mapping's offset in its file.
            maps = "".join(Path(f"/proc/{process.pid}/maps").read_text() for process in self._processes)
        sizes = _shared_files(maps)
        held = sum(_held_bytes(file, size) for file, size in sizes.items())
        return Footprint(memory / _MIB, sum(sizes.values()) / _MIB, _gpu_memory_mib(), held / _MIB)

    def memory_mib(self) -> float:
        """Quick, and with the short-lived processes that try grammars."""
        memory = 0
        for process in (self._processes[0], *self._processes[0].children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                memory += _own_bytes(process)
        return memory / _MIB


def _own_bytes(process: psutil.Process) -> int:
    usage = process.memory_info()
    return usage.rss - usage.shared  # Mapped files come and go with the page cache.


@contextmanager
def _readable() -> Iterator[None]:
    try:
        yield
    except (psutil.Error, OSError) as error:
        raise SetupError(f"a process of the server has ended, or belongs to another user: {error}") from error


def _gpu_memory_mib() -> float | None:
    """Of all GPUs and whoever uses them, since a container often cannot see what each process holds."""
    command = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    try:
        lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
        return sum(map(float, lines)) if lines else None
    except (OSError, subprocess.CalledProcessError, ValueError):  # No driver, no GPU, or "[N/A]".
        return None


def _shared_files(maps: str) -> dict[str, int]:
    """From the mappings, since other programs use /dev/shm too. Each file counts once, as far as it is mapped."""
    ends: dict[str, int] = {}
    for start, end, offset, file in re.findall(r"^(\w+)-(\w+) \S+ (\w+) .* (/dev/shm/\S+)", maps, re.MULTILINE):
        ends[file] = max(ends.get(file, 0), int(offset, 16) + int(end, 16) - int(start, 16))
    return ends


def _held_bytes(file: str, size: int) -> int:
    """A pool of the Python backend starts with Boost's allocator, which counts them. Any other file counts whole."""
    with suppress(OSError), Path(file).open("rb") as pool:
        allocated, capacity = _POOL_HEADER.unpack(pool.read(_POOL_HEADER.size).ljust(_POOL_HEADER.size))
        if capacity == size:
            return allocated
    return size
