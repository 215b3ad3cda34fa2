import io
import shutil
import subprocess
import sys

import pytest
import sentencepiece
import transformers

from draftline.config import Settings
from draftline.errors import InvalidRequest, SetupError
from draftline.models.checkpoint import locate
from draftline.prompts.text.tokenizer import ChatTokenizer
from tests.support.tiny_tokenizers import CHATML, CORPUS
from tests.support.tiny_vision import VOCAB, tiny, write_json


def test_encode_is_transformers(tokenizer, text_model):
    for add in (True, False):
        text = "<|im_start|> The ferry 龘\n"
        assert tokenizer.encode(text, add) == text_model.processor.encode(text, add_special_tokens=add)


def test_decode_skips_what_is_no_text(tokenizer):
    first, *rest = tokenizer.encode("The ferry", add_special_tokens=False)
    assert tokenizer.size < VOCAB
    assert tokenizer.decode([-1, first, tokenizer.size, *tokenizer.end_ids, *rest, VOCAB, -100]) == "The ferry"


def test_word_ids_spell_the_word_with_and_without_a_space(tokenizer):
    lead = tokenizer.encode("a")
    assert [tokenizer.decode([*lead, *run]) for run in tokenizer.word_ids("END")] == ["aEND", "a END"]
    assert [tokenizer.decode([*lead, *run]) for run in tokenizer.word_ids(" END")] == ["a END"]
    assert tokenizer.word_ids("") == []


def test_end_ids_join_the_generation_config_the_template_and_the_tokenizer(text_model, tmp_path):
    shutil.copytree(text_model.folder, tmp_path, dirs_exist_ok=True)
    write_json(tmp_path / "generation_config.json", {"eos_token_id": [7, 9]})
    end_of_turn = text_model.processor.convert_tokens_to_ids("<|im_end|>")
    end_ids = ChatTokenizer(Settings(model=str(tmp_path))).end_ids
    assert end_ids == (7, 9, end_of_turn, text_model.processor.eos_token_id)


def test_a_lone_surrogate_is_the_callers_error(tokenizer):
    with pytest.raises(InvalidRequest, match=r"lone surrogate '\\ud83d'"):
        tokenizer.encode("a\ud83d")


def test_a_missing_tokenizer_is_named(tmp_path):
    shutil.copy(tiny("byte_level").folder / "config.json", tmp_path)
    with pytest.raises(SetupError, match="has no tokenizer"):
        ChatTokenizer(Settings(model=str(tmp_path)))


def test_importing_the_text_side_loads_no_torch():
    code = "import sys, draftline.prompts.text.detokenizer; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("has_prefix", [False, True])
def test_a_sentencepiece_file_with_a_remote_class_is_read_without_its_code(tmp_path, has_prefix):
    """As InternLM2 ships it: spare pieces renamed to control tokens, and more tokens past the end."""
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=file,
        model_type="bpe",
        vocab_size=380,
        byte_fallback=True,
        add_dummy_prefix=has_prefix,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        user_defined_symbols=["[UNUSED_0]", "[UNUSED_1]", "▁▁▁▁", "\n\n"],
        minloglevel=2,
    )
    (tmp_path / "tokenizer.model").write_bytes(file.getvalue())
    added = {0: "<unk>", 1: "<s>", 2: "</s>", 3: "<|im_end|>", 4: "<|im_start|>", 380: "<IMG_CONTEXT>"}
    config = {
        "tokenizer_class": "InternLM2Tokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_internlm2.InternLM2Tokenizer", None]},
        "added_tokens_decoder": {id_: {"content": text, "special": True} for id_, text in added.items()},
        "chat_template": CHATML,
    }
    write_json(
        tmp_path / "tokenizer_config.json", config | {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    )
    write_json(tmp_path / "config.json", {})

    tokenizer = ChatTokenizer(Settings(model=str(tmp_path)))

    oracle = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    for text in [*CORPUS, "if 龘:\n     the  END"]:
        assert tokenizer.encode(text) == [1, *oracle.encode(text)]
        assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.encode("<|im_start|><IMG_CONTEXT>") == [1, 4, 380]
    assert tokenizer.end_ids == (3, 2)


@pytest.mark.parametrize(
    ("file", "content", "problem"),
    [
        ("generation_config.json", [], "must hold a JSON object"),
        ("tokenizer_config.json", None, "must hold a JSON object"),
        ("chat_template.json", {"template": "Hi"}, 'has no "chat_template"'),
    ],
)
def test_a_json_file_of_another_shape_is_named(tmp_path, file, content, problem):
    folder = shutil.copytree(tiny("byte_level").folder, tmp_path / "model")
    write_json(folder / file, content)
    with pytest.raises(SetupError, match=f"{file} {problem}"):
        ChatTokenizer(Settings(model=str(folder)))


@pytest.mark.real_weights
def test_the_real_smolvlm_decodes_every_token_as_transformers_and_ends_its_turn():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    tokenizer = ChatTokenizer(Settings(model=name))
    oracle = transformers.AutoTokenizer.from_pretrained(locate(name))
    ids = list(range(tokenizer.size))
    assert tokenizer.decode(ids) == oracle.decode(ids, skip_special_tokens=True)
    assert oracle.convert_ids_to_tokens(list(tokenizer.end_ids)) == ["<end_of_utterance>"]
