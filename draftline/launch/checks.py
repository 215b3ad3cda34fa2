"""Faults of the host and the models that would otherwise show only later, and obscurely."""

import errno
import shutil
import socket
from importlib.metadata import version
from pathlib import Path

from draftline.config import Settings
from draftline.config.server import ServerSettings
from draftline.errors import SetupError
from draftline.launch.shared_memory import SHARED_MEMORY
from draftline.models.files.downloads import cached_folder, checkpoint_names, has_weights
from draftline.models.files.formats import require_known_format
from draftline.serving.environment import check_numpy


def check_host(settings: Settings) -> None:
    check_numpy(version("numpy"))
    check_ports(settings.server)
    _check_shared_memory(settings.server)
    _check_paths(settings.server)


def check_models(settings: Settings) -> None:
    """Refuses before any download what `inspect` would. With the weights here, loading them is the check."""
    names = checkpoint_names(settings)
    if all(map(has_weights, names)):
        for name, folder in zip(names, filter(None, map(cached_folder, names)), strict=True):
            require_known_format(folder, name)
    else:
        from draftline.inspection import require_supported  # Loads torch.

        require_supported(settings)


def check_ports(server: ServerSettings) -> None:
    for name, port in server.ports.items():
        try:
            socket.create_server((server.host, port)).close()
        except OSError as error:
            flag = f"--{name.replace('_', '-')}"
            if error.errno == errno.EADDRINUSE:
                raise SetupError(f"port {port} is in use; stop what holds it, or choose another {flag}") from error
            raise SetupError(
                f"cannot listen on {server.host} port {port}; check --host and {flag} ({error.strerror})"
            ) from error


def _check_shared_memory(server: ServerSettings) -> None:
    free_mib = shutil.disk_usage(SHARED_MEMORY).free >> 20 if SHARED_MEMORY.is_dir() else 0
    if free_mib < server.min_shm_mib:
        raise SetupError(
            f"{SHARED_MEMORY} has {free_mib} MiB free, below server.min_shm_mib ({server.min_shm_mib}); "
            "raise its size (Docker: --shm-size=2g)"
        )


def _check_paths(server: ServerSettings) -> None:
    for name in ("tls_cert", "tls_key", "tls_client_ca"):
        if (path := getattr(server, name)) and not Path(path).is_file():
            raise SetupError(f"server.{name} must be a PEM file, but {path} does not exist")
    for path in server.model_repositories:
        if not Path(path).is_dir():
            raise SetupError(f"server.model_repositories must list folders, but {path} is none")
