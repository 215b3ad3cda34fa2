"""Compiles csrc/ into one shared library and caches it."""

import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path

import torch

DEFAULT_ARCHS = (80, 86, 89, 90)

_FLAGS = (
    "-shared",
    "-O3",
    "-std=c++17",
    "-lineinfo",
    "--threads=0",
    "-Xcompiler=-fPIC,-fvisibility=hidden",
    "-DUSE_CUDA",
    # PyTorch's headers then hide every part of the stable ABI that is newer than 2.10.
    "-DTORCH_TARGET_VERSION=0x020a000000000000",
    # libtorch depends on libtorch_cuda where there is one, so a CPU-only PyTorch can link the library.
    "-Xlinker=--no-as-needed",
    "-ltorch",
    "-ltorch_cpu",
)


class CudaLibraryError(RuntimeError):
    """The CUDA library cannot be built or loaded."""


def visible_archs() -> set[int]:
    """The compute capabilities of this host's GPUs, as in 90 for an H100."""
    capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    return {10 * major + minor for major, minor in capabilities}


def find_nvcc() -> str | None:
    if home := os.environ.get("CUDA_HOME"):
        return shutil.which("nvcc", path=Path(home) / "bin") or shutil.which("nvcc")
    return shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")


def build_library(archs: Collection[int]) -> Path:
    """Return a library with code for all of `archs`, compiling it unless the cache has one."""
    folder = _cache_root() / "ops" / _source_digest()
    nvcc = find_nvcc()
    # Without nvcc any compiler's build will do: an image may carry the library and not the toolkit.
    version = _nvcc_version(nvcc) if nvcc else "*"
    if cached := _find_cached(folder, version, archs):
        return cached
    if nvcc is None:
        raise CudaLibraryError(
            "Cannot build the CUDA ops: nvcc was not found. Install the CUDA toolkit and put nvcc on PATH or "
            "set CUDA_HOME; or run `python -m draftline_ops --arch "
            f"{' '.join(map(str, sorted(archs)))}` on a host that has it and copy the result into {folder}."
        )
    library = folder / f"libdraftline_ops-nvcc{version}-sm{'_'.join(map(str, sorted(archs)))}.so"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with library.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():
                _compile(nvcc, archs, library)
    except OSError as error:
        raise CudaLibraryError(
            f"Cannot build the CUDA ops: {error}. Set DRAFTLINE_CACHE to a writable folder."
        ) from error
    return library


def _cache_root() -> Path:
    return Path(os.environ.get("DRAFTLINE_CACHE") or "~/.cache/draftline").expanduser().absolute()


def _sources() -> list[Path]:
    package = Path(__file__).resolve().parent
    in_wheel = package / "csrc"
    folder = in_wheel if in_wheel.is_dir() else package.parent / "csrc"
    return sorted(path for path in folder.iterdir() if path.suffix in {".cu", ".cuh", ".cpp", ".h"})


def _source_digest() -> str:
    digest = hashlib.sha256(" ".join(_FLAGS).encode())
    for source in _sources():
        digest.update(source.name.encode() + source.read_bytes())
    return digest.hexdigest()[:16]


def _nvcc_version(nvcc: str) -> str:
    output = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    if match := re.search(r"\bV(\d+(?:\.\d+)+)", output):
        return match[1]
    raise CudaLibraryError(f"`{nvcc} --version` gave no version. Set CUDA_HOME to a working CUDA toolkit.")


def _find_cached(folder: Path, nvcc_version: str, archs: Collection[int]) -> Path | None:
    for library in sorted(folder.glob(f"libdraftline_ops-nvcc{nvcc_version}-sm*.so")):
        if set(map(str, archs)) <= set(library.stem.rpartition("-sm")[2].split("_")):
            return library
    return None


def _gencode(arch: int) -> str:
    name = "90a" if arch == 90 else arch  # Only this variant has Hopper's matrix instruction.
    return f"-gencode=arch=compute_{name},code=sm_{name}"


def _compile(nvcc: str, archs: Collection[int], library: Path) -> None:
    targets = ", ".join(f"sm_{arch}" for arch in sorted(archs))
    print(f"Building the CUDA ops for {targets}; later starts reuse them ...", file=sys.stderr, flush=True)
    torch_root = Path(torch.__file__).parent
    # Readers take no lock, so the library gets its name only once it is whole.
    partial = library.with_suffix(".partial")
    command = [
        nvcc,
        *_FLAGS,
        *map(_gencode, sorted(archs)),
        f"-I{torch_root / 'include'}",
        f"-L{torch_root / 'lib'}",
        *(str(source) for source in _sources() if source.suffix in {".cu", ".cpp"}),
        "-o",
        str(partial),
    ]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode != 0:
        raise CudaLibraryError(
            f"Cannot build the CUDA ops. Install a CUDA toolkit that supports {targets} and a C++ compiler "
            f"that it accepts, and set CUDA_HOME to it. {nvcc} said:\n{result.stdout}"
        )
    partial.replace(library)
