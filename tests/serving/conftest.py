import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import transformers

from tests.support.server import Server, wait_for
from tests.support.tiny_models import save_blurred_copy
from tests.support.tiny_vision import image_file, picture, tiny


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    """A tiny vision model, its language model alone as the oracle for text, and a draft model close to that."""
    vision = tiny("idefics3")
    text = transformers.LlamaForCausalLM(vision.model.config.text_config).eval().requires_grad_(False)
    text.model.load_state_dict(vision.model.model.text_model.state_dict())
    text.lm_head.load_state_dict(vision.model.lm_head.state_dict())
    tokenizer, draft_folder = vision.processor.tokenizer, tmp_path_factory.mktemp("draft")
    draft = save_blurred_copy(text, draft_folder, tokenizer=tokenizer)
    # The table is padded past the tokenizer, and the server never generates a padded id.
    options = {"suppress_tokens": list(range(len(tokenizer), text.config.vocab_size))}
    return SimpleNamespace(
        vision=vision,
        folder=vision.folder,
        text=text,
        tokenizer=tokenizer,
        draft=draft,
        draft_folder=draft_folder,
        options=options,
    )


@pytest.fixture(scope="session")
def photo():
    return image_file(picture(100, 70))


@pytest.fixture(scope="session")
def web(photo):
    """A loopback host of images. `/to/URL` redirects there."""
    requested = []

    class Pages(BaseHTTPRequestHandler):
        def do_GET(self):
            requested.append(self.path)
            location = {"/loop": "/loop"}.get(self.path) or self.path.partition("/to/")[2]
            self.send_response(302 if location else 404 if self.path == "/missing" else 200)
            self.send_header("Location", location)
            self.end_headers()
            try:
                self.wfile.write(photo)
                while self.path in ("/endless", "/drip"):
                    self.wfile.write(b"x" * 4096 if self.path == "/endless" else b"x")
                    threading.Event().wait(0.01 * (self.path == "/drip"))
            except OSError:
                pass

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Pages) as listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        host = f"127.0.0.1:{listener.server_port}"
        yield SimpleNamespace(host=host, url=f"http://{host}", requested=requested)
        listener.shutdown()


@pytest.fixture(scope="session")
def overlays(tmp_path_factory):
    return tmp_path_factory.mktemp("overlays")


@pytest.fixture(scope="session")
def adapter_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="session")
def shared_server(target, web, overlays, adapter_dir):
    settings = {
        "lora__adapter_dir": adapter_dir,
        "embeddings__overlay_dir": overlays,
        "server__image_url_hosts": [web.host],
        "limits__max_words": 8,
        "limits__max_word_length": 16,
        "limits__max_prompt_bytes": 20_000,
        "limits__max_logits_bytes": 2**20,
    }
    with Server(target.folder, target.draft_folder, **settings) as server:
        yield server


@pytest.fixture
def server(shared_server):
    """Split, with a draft model. Each test must leave it idle, with all cache blocks back."""
    before = shared_server.log
    yield shared_server
    shared_server.client.wait_until_ready()
    assert "restarting" not in shared_server.log.removeprefix(before), shared_server.log
    wait_for(lambda: (status := shared_server.client.status())["requests"] == status["used_blocks"] == 0)


@pytest.fixture
def client(server):
    return server.client
