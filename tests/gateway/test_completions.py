import base64
import io
import os
import zipfile

import openai
import pytest
import torch

from tests.support.gateway_server import MAX_EMBEDDING_BYTES
from tests.support.tiny_vision import HIDDEN, tiny

IDS = [60, 70, 80, 90]


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return base64.b64encode(file.getvalue()).decode()


def compressed(text):
    source, file = zipfile.ZipFile(io.BytesIO(base64.b64decode(text))), io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in source.namelist():
            archive.writestr(name, source.read(name))
    return base64.b64encode(file.getvalue()).decode()


def test_each_prompt_of_a_batch_gets_its_own_choices(complete):
    prompts, options = ["One fish", "Two birds and"], {"n": 2, "temperature": 1, "seed": 3}
    alone = [complete(prompt, **options) for prompt in prompts]

    together = complete(prompts, **options)

    expected = [choice.text for reply in alone for choice in reply.choices]
    assert [(choice.index, choice.text) for choice in together.choices] == list(enumerate(expected))
    assert together.usage.total_tokens == sum(reply.usage.total_tokens for reply in alone)


def test_the_prompt_is_echoed_only_on_request(complete, server):
    text = server.client.generate("Once", max_tokens=8).text

    assert complete("Once").choices[0].text == text
    assert "".join(chunk.choices[0].text for chunk in complete("Once", echo=True, stream=True)) == "Once" + text


def test_log_probabilities_have_the_older_shape(complete, server):
    expected = server.client.generate(input_ids=IDS, max_tokens=8, return_log_probs=True)

    (choice,) = complete(IDS, logprobs=2, extra_body={"skip_special_tokens": False}).choices

    scores = choice.logprobs
    assert scores.token_logprobs == pytest.approx(expected.log_probs, abs=1e-4)
    words = [pair for pair in zip(scores.tokens, scores.text_offset, strict=True) if not pair[0].startswith("bytes:")]
    assert words and all(choice.text.startswith(*word) for word in words)
    assert all(token in top for token, top in zip(scores.tokens, scores.top_logprobs, strict=True))


def test_embeddings_give_the_answer_of_their_ids(complete, server):
    rows = tiny("idefics3").model.get_input_embeddings().weight[IDS].clone()

    reply = complete("", extra_body={"prompt_embeds": [saved(rows), saved(rows.bfloat16()[None])]})

    assert reply.choices[0].text == complete(IDS).choices[0].text
    assert reply.choices[1].text == server.client.generate(input_embeds=rows.bfloat16(), max_tokens=8).text


def test_code_in_a_pickle_is_not_run(complete, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(openai.BadRequestError, match="one plain tensor"):
        complete("", extra_body={"prompt_embeds": saved(MakesAFolder())})
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("embeds", "cause"),
    [
        pytest.param("bm90IGEgZmlsZQ==", "torch.save", id="other bytes"),
        pytest.param("é", "base64", id="not base64"),
        pytest.param(saved({"rows": torch.ones(2, HIDDEN)}), "one dense tensor", id="dict"),
        pytest.param(saved(torch.ones(2, HIDDEN).to_sparse()), "one dense tensor", id="sparse"),
        pytest.param(saved(torch.ones(2, HIDDEN, dtype=torch.int32)), "floats", id="integers"),
        pytest.param(saved(torch.ones(HIDDEN)), "shape", id="vector"),
        pytest.param(saved(torch.ones(2, HIDDEN + 1)), str(HIDDEN), id="width"),
        pytest.param(saved(torch.ones(1, HIDDEN).expand(10**5, -1)), "max_embedding_bytes leaves", id="view"),
        pytest.param(compressed(saved(torch.ones(MAX_EMBEDDING_BYTES)[:HIDDEN])), "bytes leaves", id="compressed"),
    ],
)
def test_bad_embeddings_are_refused_with_the_cause(complete, embeds, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        complete("", extra_body={"prompt_embeds": embeds})
