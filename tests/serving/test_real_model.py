"""The published SmolVLM through Triton, against transformers in fp32."""

import os
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image, ImageDraw

from draftline.models.checkpoint import locate
from tests.support.hub import SMOLLM2, skip_unless_served
from tests.support.server import Server
from tests.support.tiny_vision import Tiny, real_processor, user_message

pytestmark = [pytest.mark.real_weights, pytest.mark.slow]

MODEL = os.environ.get("DRAFTLINE_TEST_MODEL", "HuggingFaceTB/SmolVLM-256M-Instruct")
DEVICE = os.environ.get("DRAFTLINE_TEST_DEVICE", "cpu")
TOKENS = 10
WHEN_ASKED = pytest.mark.skipif(
    not os.environ.keys() & {"DRAFTLINE_TEST_MODEL", "DRAFTLINE_TEST_DEVICE"},
    reason="each server takes a minute; set DRAFTLINE_TEST_MODEL or DRAFTLINE_TEST_DEVICE for all four",
)


def disc(colour):
    image = Image.new("RGB", (320, 240), "white")
    ImageDraw.Draw(image).ellipse((80, 40, 240, 200), fill=colour)
    return image


@pytest.fixture(scope="module")
def cases():
    """The options of a request, with the ids that transformers generates for it."""
    model = transformers.Idefics3ForConditionalGeneration.from_pretrained(locate(MODEL), dtype=torch.float32)
    real = Tiny(locate(MODEL), model, real_processor(MODEL))
    real.processor.image_processor.size = {"longest_edge": 512}
    ends = [real.processor.tokenizer.convert_tokens_to_ids("<end_of_utterance>")]
    discs = [disc(colour) for colour in ("red", "green", "blue")]
    result = []
    for chat, images in (
        (user_message("Repeat this: the ferry leaves at nine, and the ferry returns at five."), []),
        (user_message(None, "What colour is the circle?"), discs[:1]),
        (user_message(None, "First.", None, None, "Describe these pictures."), discs),
    ):
        inputs = real.inputs(chat, images)
        output = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False, eos_token_id=ends)
        ids = [id_ for id_ in output[0, inputs["input_ids"].shape[1] :].tolist() if id_ not in ends]
        result.append(({"messages": chat, "images": images, "max_tokens": TOKENS}, ids))
    return result


@pytest.mark.parametrize(
    ("draft", "colocate"),
    [
        pytest.param("ngram", False, id="ngram-split"),
        pytest.param(SMOLLM2, True, id="model-colocated"),
        pytest.param(SMOLLM2, False, id="model-split", marks=WHEN_ASKED),
        pytest.param("ngram", True, id="ngram-colocated", marks=WHEN_ASKED),
    ],
)
def test_greedy_ids_equal_transformers(cases, draft, colocate):
    if draft == SMOLLM2:
        skip_unless_served(draft)
    settings = {"colocate": colocate, "target_device": DEVICE, "dtype": "float32", "image_size": 512}
    with Server(MODEL, draft, threads=None, **settings) as server:

        def check(case, drafts):
            answer = server.client.stream(**case[0], num_draft_tokens=drafts).answer()
            assert answer.token_ids == case[1]
            return answer

        def sample(drafts):
            return server.client.generate(**cases[0][0], temperature=0.9, seed=7, num_draft_tokens=drafts).token_ids

        runs = list(product(cases, (0, 1, 2, 5, 8)))
        alone = [check(case, drafts) for case, drafts in runs]
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(check, *zip(*runs, strict=True)))
            assert len({tuple(ids) for ids in pool.map(sample, (0, 2, 5))}) == 1
        assert sum(answer.accepted_draft_tokens for answer in alone) > 0
        assert "red" in alone[5].text.lower() and alone[5].finish_reason == "stop"
        processes = server.descendants()
    # Leaving the block is a Ctrl-C.
    assert len(processes) == (10 if colocate else 12)
    assert not any(Path(f"/proc/{pid}").exists() for pid in processes)
    assert not list(Path("/dev/shm").glob(f"draftline-{server.process.pid}-*"))
