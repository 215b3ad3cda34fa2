import json
import ssl
import subprocess
import urllib.request

import pytest

from tests.support.server import Server
from tests.support.tiny_vision import tiny

pytestmark = pytest.mark.deployment


def make_certificate(folder, name, *flags):
    certificate, key = folder / f"{name}.pem", folder / f"{name}.key"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2", "-subj", f"/CN={name}"]
    subprocess.run([*command, "-out", certificate, "-keyout", key, *flags], check=True, capture_output=True)
    return certificate, key


def test_the_gateway_takes_on_mutual_tls(tmp_path):
    root, root_key = make_certificate(tmp_path, "root")
    signed = ["-CA", root, "-CAkey", root_key]
    certificate, key = make_certificate(tmp_path, "server", *signed, "-addext", "subjectAltName=IP:127.0.0.1")
    tls = {"server__tls_cert": certificate, "server__tls_key": key, "server__tls_client_ca": root}
    context = ssl.create_default_context(cafile=root)

    with Server(tiny("byte_level").folder, openai=True, colocate=True, **tls) as server:
        body = json.dumps({"prompt": "Hello", "max_tokens": 3, "ignore_eos": True}).encode()
        request = urllib.request.Request(f"https://127.0.0.1:{server.openai_port}/v1/completions", body)
        with pytest.raises(OSError, match=r"(?i)certificate|closed|reset|EOF"):
            urllib.request.urlopen(request, context=context)
        context.load_cert_chain(*make_certificate(tmp_path, "client", *signed))
        with urllib.request.urlopen(request, context=context) as response:
            assert json.load(response)["usage"]["completion_tokens"] == 3
