"""Other ways to run the repository: with TLS, a model or a module of one's own, and under a bare tritonserver."""

import os
import shutil
import subprocess
from dataclasses import replace

import grpc
import numpy as np
import pytest

from draftline.config import Settings
from draftline.launch.command import model_repository
from draftline.launch.installation import find_triton
from draftline.serving.protocol.catalog import MODELS
from draftline.serving.protocol.model_configs import render_config
from draftline_client import Client
from tests.support.server import Server, free_ports, wait_for
from tests.support.tiny_vision import HIDDEN

pytestmark = pytest.mark.slow

FLAT_PROJECTOR = f"""
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        rows = pb_utils.get_input_tensor_by_name(request, "image_layout").as_numpy()[0, :, 1].sum()
        return pb_utils.InferenceResponse([pb_utils.Tensor("image_features", np.full((1, rows, {HIDDEN}), 0.5, "f"))])
"""


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_mutual_tls_and_a_projector_from_another_repository(target, photo, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    folder, stage = tmp_path / "models" / "flat", MODELS["projector"]
    (folder / "1").mkdir(parents=True)
    (folder / "1" / "model.py").write_text(FLAT_PROJECTOR)
    (folder / "config.pbtxt").write_text(render_config(replace(stage, name="flat", outputs=stage.outputs[:1])))
    settings = {"server__tls_cert": cert, "server__tls_key": key, "server__tls_client_ca": cert}
    settings |= {"server__model_repositories": [folder.parent], "vision__projector_model": "flat"}
    credentials = grpc.ssl_channel_credentials(cert.read_bytes(), key.read_bytes(), cert.read_bytes())
    with (
        Server(target.folder, colocate=True, **settings) as server,
        Client(server.url, credentials=credentials) as client,
    ):
        encoded = client.encode("Hi", images=[photo])
        is_image = encoded["input_ids"] == target.vision.model.config.image_token_id
        assert is_image.any() and np.all(encoded["input_embeds"][is_image] == 0.5)
        direct = client.generate("Hi", images=[photo], max_tokens=8)
        assert direct.token_ids == client.generate(**encoded, max_tokens=8).token_ids
        with Client(server.url, credentials=grpc.ssl_channel_credentials(cert.read_bytes())) as anonymous:
            assert not anonymous.is_ready() and not server.client.is_ready()


def test_a_hook_is_found_on_pythonpath(client, target, tmp_path, monkeypatch):
    (folder := tmp_path / "modules-模块").mkdir()
    (folder / "own_hook.py").write_text("def negate(ids, positions, rows):\n    return -rows\n")
    monkeypatch.setenv("PYTHONPATH", str(folder))
    with Server(target.folder, colocate=True, embeddings__hook="own_hook:negate") as server:
        answer = server.client.generate("Hi", max_tokens=1, return_log_probs=True)
    negated = client.generate(input_embeds=-client.encode("Hi")["input_embeds"], max_tokens=1, return_log_probs=True)
    assert answer.token_ids == negated.token_ids
    assert answer.log_probs == pytest.approx(negated.log_probs, abs=1e-4)


def test_the_checked_in_repository_loads_under_a_bare_tritonserver(client, target, photo, tmp_path):
    """Its paths are not ASCII, which Triton's Python takes all paths for."""
    folder = shutil.copytree(target.folder, tmp_path / "modèle-模型")
    config = folder / "draftline.toml"
    config.write_text(f'model = "{folder}"\ntarget_device = "cpu"\n[engine]\nkv_cache_gib = 0.1\n')
    triton, (port,) = find_triton(Settings(), tmp_path), free_ports(1)
    command = [triton.binary, f"--model-repository={model_repository()}", f"--backend-directory={triton.backends}"]
    command += ["--grpc-address=127.0.0.1", f"--grpc-port={port}", "--allow-http=false", "--allow-metrics=false"]
    environment = os.environ | triton.environment() | {"DRAFTLINE_CONFIG": str(config), "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=environment) as process, Client(f"127.0.0.1:{port}") as bare:
        try:
            wait_for(lambda: process.poll() is not None or bare.is_ready(), 600)
            answer = bare.generate("Hi", images=[photo], max_tokens=8)
            assert bare.status()["model"] == str(folder)
        finally:
            process.terminate()
    assert process.returncode == 0
    assert answer.token_ids == client.generate("Hi", images=[photo], max_tokens=8).token_ids
