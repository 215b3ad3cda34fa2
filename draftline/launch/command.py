"""The command line, the environment and the model repository that tritonserver starts with."""

import ctypes
import math
import os
import socket
from pathlib import Path

import draftline
from draftline.config import Settings
from draftline.config.server import ServerSettings
from draftline.launch.installation import Installation
from draftline.launch.ports import LOOPBACK
from draftline.serving.environment import SETTINGS_VARIABLE
from draftline.serving.protocol.catalog import CALLS_PER_FRONT, FRONTEND, MODELS, WORKERS

_SPARE_THREADS = 16
_LARGEST_FIRST_POOL_MIB = 8
_MOST_CPU_THREADS_BESIDE_A_GPU = 8
_CLIENT_SHM = "--allow-client-shm"
"""From Triton 2.69 on, the client's `shared_memory` needs it. A release without the flag always allows that."""


def model_repository() -> Path:
    """Inside the package once installed; beside it in a checkout."""
    package = Path(draftline.__file__).parent
    return next(filter(Path.is_dir, (package / "model_repository", package.parent / "model_repository")))


def lay_out_repository(settings: Settings, folder: Path) -> Path:
    """Links the models to load. Choosing them by flag would open Triton's model-loading API to callers."""
    unused = [*(WORKERS if settings.colocate else ()), *(() if settings.server.openai_port else [FRONTEND])]
    for name in MODELS.keys() - unused:
        source, version = model_repository() / name, folder / name / "1"
        version.mkdir(parents=True)
        (version.parent / "config.pbtxt").symlink_to(source / "config.pbtxt")
        if not MODELS[name].steps:
            (version / "model.py").symlink_to(source / "1" / "model.py")
    return folder


def triton_command(
    settings: Settings, triton: Installation, repository: Path, shm_prefix: str, metrics_port: int
) -> list[str]:
    """`metrics_port` is for the launcher alone, which serves the public one."""
    server = settings.server
    python_backend = {
        "shm-region-prefix-name": shm_prefix,
        "shm-default-byte-size": _first_pool_mib(server) * 2**20,
        "thread-pool-size": CALLS_PER_FRONT + _SPARE_THREADS,
    }
    return [
        str(triton.binary),
        f"--backend-directory={triton.backends}",
        *(f"--model-repository={folder}" for folder in (repository, *server.model_repositories)),
        *(f"--backend-config=python,{name}={value}" for name, value in python_backend.items()),
        f"--model-load-thread-count={len(MODELS)}",
        "--disable-auto-complete-config",  # It would start every model's process twice.
        "--log-info=false",
        *(f"--{name}-address={socket.gethostbyname(server.host)}" for name in ("grpc", "http")),
        f"--grpc-port={server.grpc_port}",
        f"--http-port={server.http_port}",
        f"--metrics-address={LOOPBACK}",
        f"--metrics-port={metrics_port}",
        *([f"{_CLIENT_SHM}=true"] if triton.has_flag(_CLIENT_SHM) else []),
        *_gpu_arguments(settings),
        *_tls_arguments(server),
        *server.triton_args,
    ]


def child_environment(settings: Settings, triton: Installation) -> dict[str, str]:
    cores = _usable_cores()
    defaults = {
        "OMP_NUM_THREADS": str(min(cores, _MOST_CPU_THREADS_BESIDE_A_GPU) if _uses_gpu(settings) else cores),
        # The models take turns on the same cores, so the threads of an idle one must go to sleep quickly.
        "GOMP_SPINCOUNT": "10000",
        "KMP_BLOCKTIME": "1",
        "OPENBLAS_NUM_THREADS": "1",
        # Triton's hundreds of threads would each hoard freed blocks, and each arena would keep its own peak.
        "GLIBC_TUNABLES": "glibc.malloc.tcache_max=256",
        "MALLOC_ARENA_MAX": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "PYTHONUNBUFFERED": "1",
        "PYTHONUTF8": "1",
    }
    own = {SETTINGS_VARIABLE: settings.model_dump_json(exclude_unset=True)}
    return defaults | dict(os.environ) | triton.environment() | own


def _first_pool_mib(server: ServerSettings) -> int:
    """From Triton's 1 MiB, each model's pool would step up for thousands of requests, as rarer peaks come."""
    return min(max(server.min_shm_mib // 64, 1), _LARGEST_FIRST_POOL_MIB)


def _gpu_arguments(settings: Settings) -> list[str]:
    if not _uses_gpu(settings):
        return ["--pinned-memory-pool-byte-size=0", "--allow-gpu-metrics=false"]
    index = settings.target_device.partition(":")[2] or "0"
    size = settings.server.cuda_pool_mib * 2**20
    return [f"--cuda-memory-pool-byte-size={index}:{size}"] if size else []


def _tls_arguments(server: ServerSettings) -> list[str]:
    if not server.tls_cert:
        return []
    arguments = [f"--grpc-server-cert={server.tls_cert}", f"--grpc-server-key={server.tls_key}"]
    if server.tls_client_ca:
        return [*arguments, "--grpc-use-ssl-mutual=true", f"--grpc-root-cert={server.tls_client_ca}"]
    return [*arguments, "--grpc-use-ssl=true"]


def _uses_gpu(settings: Settings) -> bool:
    """Asks for the driver, since importing torch to ask it would add seconds to every start."""
    if settings.target_device != "auto":
        return settings.target_device != "cpu"
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _usable_cores() -> int:
    """A container often sees all of its host's cores, but may use only a few."""
    cores = len(os.sched_getaffinity(0))
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # No cgroup, or a quota of "max".
        return cores
