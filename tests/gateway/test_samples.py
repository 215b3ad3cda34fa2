"""Runs the Python in README.md, docs/client.md and docs/openai.md, on a tiny model."""

import re
import shutil

import pytest

from tests.support.gateway_server import API_KEY
from tests.support.image import ROOT
from tests.support.tiny_vision import tiny


@pytest.mark.parametrize("page", ["README.md", "docs/client.md", "docs/openai.md"])
def test_the_samples_run_and_print_an_answer(server, model, page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "examples" / "sample.png", "photo.jpg")
    ours = {
        "127.0.0.1:8001": server.url,
        "127.0.0.1:8003": f"127.0.0.1:{server.openai_port}",
        "unused": API_KEY,
        "SmolVLM-500M-Instruct": model,
        "HuggingFaceTB/SmolLM2-135M-Instruct": str(tiny("byte_level").folder),
    }
    names = {"rows": tiny("idefics3").model.get_input_embeddings().weight[60:64].clone()}
    samples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert samples
    for code in samples:
        capsys.readouterr()
        exec(re.sub("|".join(map(re.escape, ours)), lambda match: ours[match[0]], code), names)
        assert capsys.readouterr().out.strip(), code
