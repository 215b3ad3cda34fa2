import asyncio

from draftline.config import load_settings
from draftline.gateway.served_model import ServedModel
from draftline_client import AsyncClient
from tests.support.server import free_ports


def test_the_model_is_listed_before_triton_listens():
    async def card():
        async with AsyncClient(f"127.0.0.1:{free_ports(1)[0]}") as client:
            return await ServedModel(client, load_settings(None, {"model": "some/model"})).card("model")

    listed = asyncio.run(card())
    assert (listed["id"], listed["max_model_len"]) == ("some/model", None)
