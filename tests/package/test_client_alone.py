"""The client's own wheel, in an environment that holds nothing else. CLIENT_PYTHONS names other interpreters to try."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from tests.support.image import ROOT
from tests.support.tiny_vision import HIDDEN

pytestmark = pytest.mark.deployment

PICTURE = str(ROOT / "examples" / "sample.png")
PROGRAM = """
import asyncio, importlib.util, json, sys
import numpy as np
from draftline_client import AsyncClient, Client

url, picture, hidden = sys.argv[1:]
options = {"messages": [{"role": "user", "content": "Hi"}], "images": [picture], "max_tokens": 24, "ignore_eos": True}

async def with_asyncio():
    async with AsyncClient(url) as client:
        async with await client.stream("Hi", max_tokens=1000, ignore_eos=True) as abandoned:
            await anext(abandoned)
        return [int(token) async for chunk in await client.stream(**options) for token in chunk.token_ids]

with Client(url, shared_memory=True) as client:
    rows = np.ones((512, int(hidden)), np.float32)
    print(json.dumps({
        "numpy": np.__version__[0],
        "server's packages": [name for name in ("torch", "draftline", "PIL") if importlib.util.find_spec(name)],
        "streamed": [int(token) for chunk in client.stream(**options) for token in chunk.token_ids],
        "asyncio": asyncio.run(with_asyncio()),
        "from rows": client.generate(input_embeds=rows, max_tokens=4).text,
    }))
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("client-wheel")
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder, ROOT / "client"], check=True)
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("python", os.environ.get("CLIENT_PYTHONS", sys.executable).split())
def test_it_streams_an_answer_under_numpy_2(gateway_server, wheel, tmp_path, python):
    subprocess.run([python, "-m", "venv", tmp_path], check=True)
    alone = [tmp_path / "bin" / "python", "-I"]
    subprocess.run([*alone, "-m", "pip", "install", wheel], check=True)

    printed = subprocess.check_output([*alone, "-c", PROGRAM, gateway_server.url, PICTURE, str(HIDDEN)], cwd=tmp_path)

    client, chat = gateway_server.client, [{"role": "user", "content": "Hi"}]
    tokens = list(client.generate(messages=chat, images=[PICTURE], max_tokens=24, ignore_eos=True).token_ids)
    assert json.loads(printed) == {
        "numpy": "2",
        "server's packages": [],
        "streamed": tokens,
        "asyncio": tokens,
        "from rows": client.generate(input_embeds=np.ones((512, HIDDEN), np.float32), max_tokens=4).text,
    }
