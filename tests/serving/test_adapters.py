import asyncio

import pytest
import torch

from draftline_client import AsyncClient, Client, InvalidRequestError
from tests.support.tiny_adapters import save_adapter
from tests.support.tiny_models import oracle_ids
from tests.support.tiny_vision import picture, user_message

IDS = [5, 9, 33, 12, 70]


def test_adapters_share_rounds_in_the_split_placement_and_are_read_again(server, target, adapter_dir):
    """They were trained on the language model alone."""
    oracles = {name: save_adapter(target.text, adapter_dir / name, seed) for seed, name in enumerate(["fr", "größe"])}
    expected = [oracle_ids(model, IDS, 12, **target.options) for model in (*oracles.values(), target.text)]
    assert len(set(map(tuple, expected))) == 3
    options = {"input_ids": IDS, "max_tokens": 12, "ignore_eos": True, "num_draft_tokens": 3}

    async def together():
        async with AsyncClient(server.url) as client:
            return await asyncio.gather(*(client.generate(lora=name, **options) for name in (*oracles, None)))

    assert [answer.token_ids for answer in asyncio.run(together())] == expected
    save_adapter(target.text, adapter_dir / "fr", seed=1)
    assert server.client.generate(lora="fr", **options).token_ids == expected[1]
    with pytest.raises(InvalidRequestError, match=r"no lora\.adapter_dir"):
        server.client.generate(lora="fr", use_draft_model=True, input_ids=IDS)


def test_a_picture_through_the_ensemble(server, target, adapter_dir, photo):
    vision = target.vision
    oracle = save_adapter(vision.model, adapter_dir / "seeing", target_modules=r".*text_model.*_proj")
    inputs = vision.inputs(user_message(None, "What is this?"), [picture(100, 70)])
    with torch.no_grad():
        expected = oracle.generate(**inputs, max_new_tokens=6, do_sample=False, **target.options)[0, -6:].tolist()
    with Client(server.url, model="ensemble") as client:
        asked = {"messages": user_message(None, "What is this?"), "images": [photo], "max_tokens": 6}
        assert client.generate(lora="seeing", **asked).token_ids == expected != client.generate(**asked).token_ids
