"""What a checkpoint brings with it: sampling defaults, and a tokenizer that adds a BOS."""

import logging
import shutil

import pytest

from draftline.local import LocalEngine
from draftline.serving.model_info import log_unused_defaults
from tests.support.tiny_vision import tiny, write_json

TEXT_MODEL = "sentencepiece"


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    folder = shutil.copytree(tiny(TEXT_MODEL).folder, tmp_path_factory.mktemp("defaults"), dirs_exist_ok=True)
    config = {"do_sample": True, "temperature": 5.0, "top_k": 1, "top_p": 1.0, "max_new_tokens": 9, "min_p": None}
    write_json(folder / "generation_config.json", config)
    with LocalEngine(tiny(TEXT_MODEL).settings(model=str(folder), draft="none")) as engine:
        yield engine


def test_the_sampling_defaults_are_keywords_of_generate(local):
    defaults = local.model_info()["sampling_defaults"]
    assert defaults == {"temperature": 5.0, "top_k": 1, "top_p": 1.0, "max_tokens": 9}
    assert local.generate("Go", **defaults).token_ids == local.generate("Go", max_tokens=9).token_ids


def test_the_log_names_the_setting_only_where_it_would_matter(local, caplog):
    with caplog.at_level(logging.INFO, "draftline"):
        log_unused_defaults(tiny(TEXT_MODEL).settings())
        log_unused_defaults(tiny(TEXT_MODEL).settings(model=local.settings.model, server={"generation_defaults": True}))
        assert not caplog.messages
        log_unused_defaults(local.settings)
    assert "has temperature 5.0, top_k 1, max_tokens 9; set server.generation_defaults" in caplog.text


@pytest.mark.parametrize(
    ("prompt", "count"),
    [
        ({"prompt": "Go"}, 1),
        ({"prompt": "<s>Go"}, 1),
        ({"prompt": "<s>Go", "add_special_tokens": True}, 1),
        ({"prompt": "Go", "add_special_tokens": False}, 0),
        ({"messages": [{"role": "user", "content": "Go"}]}, 0),
        ({"messages": [{"role": "user", "content": "Go"}], "add_special_tokens": True}, 1),
    ],
)
def test_a_prompt_never_gets_a_second_bos(local, prompt, count):
    ids, bos = local.tokenize(**prompt), tiny(TEXT_MODEL).processor.bos_token_id
    assert ids.count(bos) == ids[:1].count(bos) == count
    assert local.generate(**prompt, max_tokens=1).prompt_tokens == len(ids)
