"""Finds a tritonserver that can run Python models with this environment's packages."""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from draftline.config import Settings
from draftline.errors import SetupError
from draftline.launch.import_paths import pythons_with_our_paths

_CONTAINER_BINARY = Path("/opt/tritonserver/bin/tritonserver")
STUB = "triton_python_backend_stub"


@dataclass(frozen=True)
class Installation:
    binary: Path
    backends: Path
    libraries: tuple[Path, ...] = ()
    pythons: tuple[Path, ...] = ()
    """Folders to search for a Python before this one's."""

    def environment(self) -> dict[str, str]:
        """The stub finds its packages through the first Python on PATH."""
        return {
            "PATH": _in_front([*self.pythons, Path(sys.executable).parent], "PATH"),
            "LD_LIBRARY_PATH": _in_front(list(self.libraries), "LD_LIBRARY_PATH"),
        }

    def has_flag(self, flag: str) -> bool:
        """Triton refuses a flag that it does not know, and has none that prints its version."""
        usage = subprocess.run([self.binary, "--help"], env=os.environ | self.environment(), capture_output=True)
        return f"{flag} ".encode() in usage.stderr


def find_triton(settings: Settings, scratch: Path) -> Installation:
    """The wheel's backend folder must be put together first, under `scratch`."""
    if chosen := settings.server.tritonserver:
        if not (found := shutil.which(chosen)):
            raise SetupError(f"server.tritonserver must be a program, but {chosen} is none")
        return _installed(Path(found))
    if found := shutil.which("tritonserver") or shutil.which(_CONTAINER_BINARY):
        return _installed(Path(found))
    return _from_wheel(scratch)


def _installed(binary: Path) -> Installation:
    backends = binary.resolve().parents[1] / "backends"
    if not (backends / "python" / STUB).exists():
        raise SetupError(f"{binary} has no Python backend in {backends}; set server.tritonserver to one with it")
    return Installation(binary, backends)


def _from_wheel(scratch: Path) -> Installation:
    spec = importlib.util.find_spec("pytriton")
    if spec is None or not spec.submodule_search_locations:
        raise SetupError("no tritonserver is installed; run: pip install nvidia-pytriton==0.7.0")
    package = Path(spec.submodule_search_locations[0])
    root, python = package / "tritonserver", f"{sys.version_info.major}.{sys.version_info.minor}"
    stub, binary = root / "python_backend_stubs" / python / STUB, root / "bin" / "tritonserver"
    for program in (binary, stub):
        if not os.access(program, os.X_OK):
            raise SetupError(f"{program} is missing or not executable; reinstall nvidia-pytriton")
    backend = scratch / "backends" / "python"
    backend.mkdir(parents=True, exist_ok=True)
    for file in (*(root / "backends" / "python").glob("*.*"), stub):
        (backend / file.name).symlink_to(file)
    libraries = (package.resolve().parent / "nvidia_pytriton.libs", Path(sysconfig.get_config_var("LIBDIR")))
    return Installation(binary, backend.parent, libraries, pythons_with_our_paths(scratch))


def _in_front(folders: list[Path], variable: str) -> str:
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))
