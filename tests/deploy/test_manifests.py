"""What can be checked of the image, the compose file and the manifests without Docker or a cluster."""

import argparse
import os
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
import yaml

from draftline.cli import serve
from tests.support.image import ROOT, instructions
from tests.support.server import Server, free_ports, wait_for
from tests.support.tiny_vision import tiny

pytestmark = pytest.mark.deployment

TOOLS = Path(sys.executable).parent
MANIFESTS = sorted((ROOT / "deploy" / "kubernetes").glob("*.yaml"))
OBJECTS = {item["kind"]: item for path in MANIFESTS for item in yaml.safe_load_all(path.read_text())}


def served_with(arguments):
    parser = argparse.ArgumentParser()
    serve.add_arguments(parser)
    (entry_point,) = instructions("ENTRYPOINT")
    return serve.settings_from(parser.parse_args([*entry_point[2:], *map(str, arguments)]))


def compose_services(*flags):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("COMPOSE_", "DRAFTLINE_"))}
    output = subprocess.check_output(["docker-compose", *flags, "config"], cwd=ROOT, env=environment)
    return yaml.safe_load(output)["services"]


def ports_of(settings):
    return {getattr(settings.server, f"{name}_port") for name in ("http", "grpc", "metrics", "openai")}


def test_hadolint_finds_nothing():
    subprocess.run([TOOLS / "hadolint", ROOT / "Dockerfile"], check=True)


@pytest.mark.parametrize(
    ("profile", "devices"), [("cpu", ("cpu", "auto")), ("gpu", ("cuda", "auto")), ("two-gpus", ("cuda:0", "cuda:1"))]
)
def test_each_profile_is_a_valid_server_published_on_loopback(profile, devices):
    service = compose_services("--profile", profile)[profile]
    assert service["init"] and service["shm_size"] and service["restart"] == "unless-stopped"

    settings = served_with(["--config", ROOT / "deploy" / "draftline.toml", *service["command"]])

    assert (settings.target_device, settings.draft_device) == devices
    # Version 1 of docker-compose prints a port as text, and later ones as a table.
    ports = {
        port if isinstance(port, str) else "{host_ip}:{published}:{target}/tcp".format(**port)
        for port in service["ports"]
    }
    assert ports == {f"127.0.0.1:{port}:{port}/tcp" for port in ports_of(settings)}


@pytest.mark.parametrize("version", ["1.31", "1.35"])
def test_the_manifests_fit_the_kubernetes_schema(version):
    from kubernetes_validate import validate  # Only `make test-deployment` installs it.

    for item in OBJECTS.values():
        validate(item, version, strict=True)


def test_the_manifests_agree_with_the_server(tmp_path):
    pod = OBJECTS["Deployment"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    config = tmp_path / "draftline.toml"
    config.write_text(OBJECTS["ConfigMap"]["data"]["draftline.toml"])

    settings = served_with([*container["args"], "--config", config])

    named_ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert named_ports == {name: getattr(settings.server, f"{name}_port") for name in named_ports}
    assert {port["targetPort"] for port in OBJECTS["Service"]["spec"]["ports"]} <= named_ports.keys()
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][-1])
    assert pod["terminationGracePeriodSeconds"] > pause + settings.server.drain_seconds


def test_a_server_has_the_probes_and_the_scaling_metric():
    (container,) = OBJECTS["Deployment"]["spec"]["template"]["spec"]["containers"]
    (metric,) = OBJECTS["HorizontalPodAutoscaler"]["spec"]["metrics"]
    ports = {"health": free_ports(1)[0]}

    with Server(tiny("byte_level").folder, colocate=True, server__health_port=ports["health"]) as server:
        for probe in (container[f"{kind}Probe"]["httpGet"] for kind in ("startup", "readiness", "liveness")):
            urllib.request.urlopen(f"http://127.0.0.1:{ports[probe['port']]}{probe['path']}").close()
        wait_for(lambda: metric["pods"]["metric"]["name"] in server.metrics())
