import shutil

import openai
import pytest

from tests.support.tiny_adapters import save_adapter
from tests.support.tiny_vision import tiny

MESSAGES = [{"role": "user", "content": "Tell me about the sea."}]


@pytest.fixture
def pirate(gateway_adapters):
    folder = gateway_adapters / "pirate"
    yield save_adapter(tiny("idefics3").model, folder, target_modules=r".*text_model.*_proj")
    shutil.rmtree(folder)


def test_adapters_are_listed_while_they_are_there(api, model, pirate):
    assert [(card.id, getattr(card, "parent", None)) for card in api.models.list()] == [
        (model, None),
        ("pirate", model),
    ]
    assert api.models.retrieve("pirate").id == "pirate"
    with pytest.raises(openai.NotFoundError, match=r"the adapters \[.{1,2}pirate.{1,2}\], not"):
        api.completions.create(model="../pirate", prompt="a")


def test_model_picks_an_adapter_on_every_route(api, http, chat, complete, pirate):
    vision = tiny("idefics3")
    tokenizer, inputs = (
        vision.processor.tokenizer,
        vision.inputs([{"role": "user", "content": [{"type": "text", "text": "Tell me about the sea."}]}], None),
    )
    padding = list(range(len(tokenizer), vision.model.config.text_config.vocab_size))
    ids = pirate.generate(**inputs, max_new_tokens=12, do_sample=False, suppress_tokens=padding)[0]
    expected = tokenizer.decode(ids[-12:], skip_special_tokens=True)
    options = {"model": "pirate", "temperature": 0}
    chatted, completed = chat(model="pirate"), complete(ids[:-12].tolist(), model="pirate", max_tokens=12)
    response = api.responses.create(input=MESSAGES, max_output_tokens=12, **options)
    message = http.post("/v1/messages", json={"messages": MESSAGES, "max_tokens": 12, **options}).json()
    texts = chatted.choices[0].message.content, completed.choices[0].text, response.output_text
    assert {text.strip() for text in (*texts, message["content"][0]["text"])} == {expected.strip()}
    assert {chatted.model, completed.model, response.model, message["model"]} == {"pirate"}
    assert chat().choices[0].message.content != chatted.choices[0].message.content
    assert http.post("/tokenize", json={"model": "pirate", "messages": MESSAGES}).json()["tokens"] == ids[:-12].tolist()
