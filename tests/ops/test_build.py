"""The cache around nvcc, driven by a script that stands in for the compiler."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from draftline_ops import CudaLibraryError, build, load_cuda_library

COMPILER = """#!/bin/sh
if [ "$1" = --version ]; then echo "release, V$COMPILER_VERSION"; exit; fi
echo run >> "$0.log"
for output; do :; done
echo library > "$output"
sleep 0.05
if [ -n "$COMPILER_ERROR" ]; then echo "$COMPILER_ERROR" >&2; exit 1; fi
"""


@pytest.fixture
def count_builds(tmp_path, monkeypatch):
    nvcc, log = tmp_path / "bin" / "nvcc", tmp_path / "bin" / "nvcc.log"
    nvcc.parent.mkdir()
    nvcc.write_text(COMPILER)
    nvcc.chmod(0o755)
    log.touch()
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("DRAFTLINE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("COMPILER_VERSION", "13.0.1")
    return lambda: len(log.read_text().split())


def test_simultaneous_starts_share_one_build(count_builds, tmp_path, capsys):
    with ThreadPoolExecutor(4) as pool:
        (library,) = set(pool.map(build.build_library, [{90}] * 4))
    assert count_builds() == 1
    assert library.is_relative_to(tmp_path / "cache")
    assert capsys.readouterr().err.count("Building the CUDA ops for sm_90") == 1


def test_a_build_serves_only_the_archs_it_has(count_builds):
    both = build.build_library({80, 90})
    assert build.build_library({90}) == both
    assert build.build_library({89}) != both
    assert count_builds() == 2


def test_a_new_compiler_or_source_rebuilds(count_builds, tmp_path, monkeypatch):
    source = tmp_path / "kernel.cu"
    monkeypatch.setattr(build, "_sources", lambda: [source])
    source.write_text("first")
    build.build_library({90})
    source.write_text("second")
    build.build_library({90})
    monkeypatch.setenv("COMPILER_VERSION", "13.1.0")
    build.build_library({90})
    assert count_builds() == 3


def test_without_nvcc_only_the_cache_serves(count_builds, monkeypatch):
    library = build.build_library({90})
    monkeypatch.setattr(build, "find_nvcc", lambda: None)
    assert build.build_library({90}) == library
    with pytest.raises(CudaLibraryError, match=r"nvcc was not found.*CUDA_HOME.*--arch 80"):
        build.build_library({80})


def test_a_failed_build_shows_the_compilers_words_and_is_not_cached(count_builds, monkeypatch):
    monkeypatch.setenv("COMPILER_ERROR", "unsupported host compiler")
    for _ in range(2):
        with pytest.raises(CudaLibraryError, match="unsupported host compiler"):
            build.build_library({90})
    assert count_builds() == 2


def test_an_unusable_cache_folder_names_the_setting(count_builds, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(CudaLibraryError, match="Set DRAFTLINE_CACHE"):
        build.build_library({90})


def test_loading_without_a_gpu_says_so(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(CudaLibraryError, match="need a GPU"):
        load_cuda_library.__wrapped__()
