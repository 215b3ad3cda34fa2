"""What `draftline` takes on its command line, and what it passes on to tritonserver."""

import argparse
import tomllib

import pytest

from draftline.cli import main, serve
from draftline.config import Settings
from draftline.errors import SetupError
from draftline.launch.command import triton_command
from draftline.launch.installation import Installation, find_triton
from tests.support.image import ROOT


def settings_of(*arguments):
    parser = argparse.ArgumentParser()
    serve.add_arguments(parser)
    return serve.settings_from(parser.parse_args(arguments))


def printed_by(capsys, *arguments):
    with pytest.raises(SystemExit, match="0"):
        main(arguments)
    return " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("package", [".", "client"])
def test_the_version_is_that_of_both_packages(capsys, package):
    version = tomllib.loads((ROOT / package / "pyproject.toml").read_text())["project"]["version"]
    assert printed_by(capsys, "--version") == f"draftline {version}"


def test_help_gives_the_defaults(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    text = printed_by(capsys, "serve", "--help")
    for default in (Settings().model, "auto", "127.0.0.1", 8000, 8001, 8002, "off"):
        assert f"(default: {default})" in text
    assert "(default: 127.0.0.1:8001)" in printed_by(capsys, "generate", "--help")
    assert "the target; required unless --config names one" in printed_by(capsys, "train-head", "--help")


def test_the_model_and_the_port_go_as_in_vllm():
    assert settings_of("org/name", "--port", "9000") == settings_of("--model", "org/name", "--openai-port", "9000")
    assert settings_of("--port", "9000", "org/name").model == "org/name"
    with pytest.raises(SetupError, match="give one model"):
        settings_of("org/name", "--model", "org/other")


def test_tritons_http_gives_way_to_the_port_unless_it_was_named(tmp_path):
    assert settings_of("--port", "8000").server.ports == {
        "grpc_port": 8001,
        "http_port": 8003,
        "metrics_port": 8002,
        "openai_port": 8000,
    }
    (tmp_path / "draftline.toml").write_text("server.http_port = 9000")
    assert settings_of("--port", "8000", "--config", str(tmp_path / "draftline.toml")).server.http_port == 9000
    with pytest.raises(SetupError, match="each port must differ"):
        settings_of("--port", "8000", "--http-port", "8000")


@pytest.mark.parametrize(("usage", "is_passed"), [("--allow-client-shm <boolean>", True), ("--id <string>", False)])
def test_client_shared_memory_is_allowed_where_triton_asks_for_that(tmp_path, usage, is_passed):
    binary = tmp_path / "tritonserver"
    binary.write_text(f"#!/bin/sh\necho '  {usage}' >&2\nexit 1\n")
    binary.chmod(0o755)

    command = triton_command(Settings(), Installation(binary, tmp_path), tmp_path, "prefix", 8002)

    assert ("--allow-client-shm=true" in command) == is_passed


def test_a_real_tritonserver_tells_its_flags(tmp_path):
    triton = find_triton(Settings(), tmp_path)
    assert triton.has_flag("--grpc-port") and not triton.has_flag("--grpc-po")
