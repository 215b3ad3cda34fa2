"""Installs Draftline into a clean environment outside the checkout, in each way that users do, and runs it."""

import os
import re
import shutil
import signal
import subprocess
import sys
import zipfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

from draftline_ops.build import find_nvcc
from tests.support.image import ROOT, instructions
from tests.support.server import free_ports
from tests.support.tiny_vision import tiny

pytestmark = pytest.mark.deployment

PLACES_IN_WHEEL = {
    "draftline/": "draftline/",
    "client/draftline_client/": "draftline_client/",
    "ops/draftline_ops/": "draftline_ops/",
    "ops/csrc/": "draftline_ops/csrc/",
    "model_repository/": "draftline/model_repository/",
}


class Home:
    """A folder with the image's environment in it, made by the image's own install commands."""

    def __init__(self, folder):
        self.folder, self.venv = folder, folder / "venv"
        python = Path(sys.executable).resolve()
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")} | {
            "PATH": os.pathsep.join([str(self.venv / "bin"), str(python.parent), os.defpath]),
            "DRAFTLINE_CACHE": str(folder / "ops"),
            "CUDA_ARCHS": "90" if find_nvcc() else "",
            "CUDA_HOME": os.environ.get("CUDA_HOME", str(Path(find_nvcc() or "bin/nvcc").parents[1])),
        }

    def run(self, *command, cwd=None):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        result = subprocess.run(command, cwd=cwd or self.folder, env=self.environment, **pipes)
        assert result.returncode == 0, result.stdout
        return result.stdout

    def reinstall(self, source):
        self.run("python", "-m", "pip", "uninstall", "--yes", "draftline")
        self.run("python", "-m", "pip", "install", "--constraint", ROOT / "constraints.txt", source)

    @contextmanager
    def serving(self, *command):
        ports = dict(zip(("grpc", "http", "metrics", "openai", "health"), free_ports(5), strict=True))
        flags = ["--host=127.0.0.1", "--target-device=cpu", *(f"--{name}-port={port}" for name, port in ports.items())]
        pipes = {"stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen([*command, *flags], cwd=self.folder, env=self.environment, **pipes) as server:
            try:
                assert any(print(line, end="") or line.startswith("draftline: ready") for line in server.stderr)
                yield ports
            finally:
                server.send_signal(signal.SIGTERM)
                server.communicate(timeout=120)
        assert server.returncode == 0

    def ask(self, ports):
        flags = [f"--url=127.0.0.1:{ports['grpc']}", f"--image={ROOT / 'examples' / 'sample.png'}", "--max-tokens=48"]
        return self.run("draftline", "generate", "Describe this picture.", *flags)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home, context = Home(tmp_path_factory.mktemp("home")), tmp_path_factory.mktemp("context")
    admitted = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    home.run("cp", "--archive", "--parents", *admitted, context, cwd=ROOT)
    for step in re.findall(r"deploy/install.sh (\w+)", "\n".join(instructions("RUN"))):
        home.run("deploy/install.sh", step, home.venv, cwd=context)
    shutil.rmtree(context)
    yield home
    shutil.rmtree(home.folder)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_file_of_the_product_and_no_other(wheel):
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard", *PLACES_IN_WHEEL]
    files = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    expected = {
        place + file.removeprefix(folder)
        for file in files
        for folder, place in PLACES_IN_WHEEL.items()
        if file.startswith(folder)
    }

    assert "draftline/kernels/gpu/products/tiles.json" in expected
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == expected


def test_the_images_own_commands_start_a_healthy_server(home):
    (entry_point,), (health_check,) = instructions("ENTRYPOINT"), instructions("HEALTHCHECK")
    command = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]["cpu"]["command"]
    config = f"--config={ROOT / 'deploy' / 'draftline.toml'}"

    with home.serving(*entry_point, *command, config, f"--model={tiny('idefics3').folder}") as ports:
        health_port = entry_point[entry_point.index("--health-port") + 1]
        assert f":{health_port}/" in health_check[-1]
        home.run(*health_check[:-1], health_check[-1].replace(health_port, str(ports["health"])))
        assert "tokens per round" in home.ask(ports)
    assert bool(list(home.folder.glob("ops/**/*.so"))) == bool(find_nvcc())


@pytest.mark.real_weights
def test_the_wheel_runs_the_main_job(home, wheel):
    home.reinstall(wheel)

    with home.serving("draftline", "serve", "--image-size=512") as ports:
        output = home.ask(ports)

    assert "house" in output
    assert float(re.search(r"([\d.]+) tokens per round", output)[1]) > 1.2


def test_the_two_packages_leave_each_other_whole(home, wheel):
    def client_file():
        return Path(home.run("python", "-c", "import draftline_client.client as c; print(c.__file__)").strip())

    home.reinstall(wheel)
    servers_own = client_file()

    home.run("python", "-m", "pip", "install", ROOT / "client")
    assert client_file() == servers_own
    home.run("python", "-m", "pip", "uninstall", "--yes", "draftline-client")
    assert client_file() == servers_own

    home.run("python", "-m", "pip", "install", ROOT / "client")
    home.run("python", "-m", "pip", "uninstall", "--yes", "draftline")
    assert client_file() != servers_own
    home.run("python", "-m", "pip", "uninstall", "--yes", "draftline-client")


def test_a_git_url_installs_a_working_server(home):
    home.reinstall(f"git+{ROOT.as_uri()}")

    with home.serving("draftline", "serve", f"--model={tiny('idefics3').folder}") as ports:
        assert "tokens per round" in home.ask(ports)
