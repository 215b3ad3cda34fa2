import pytest

from draftline.prompts.encoder import PromptEncoder, Stages
from draftline.prompts.inputs import PromptInput
from draftline.prompts.text.tokenizer import ChatTokenizer
from tests.support.tiny_vision import tiny


@pytest.fixture(scope="session", params=["byte_level", "sentencepiece"])
def text_model(request):
    return tiny(request.param)


@pytest.fixture(scope="session")
def tokenizer(text_model):
    return ChatTokenizer(text_model.settings())


@pytest.fixture(scope="session")
def stages():
    """Of a tiny Idefics3 that makes one tile, of 9 rows, of every image."""
    return Stages.local(tiny("idefics3").settings(image_size=48))


@pytest.fixture
def encode(stages):
    encoder = PromptEncoder(tiny("idefics3").settings(image_size=48), stages)
    return lambda **inputs: encoder.encode(PromptInput(**inputs))
