"""InternVL2-4B's layout: Phi-3 under `language_model.`, a bare SentencePiece file and the `phi3-chat` format."""

import copy
import json

import pytest
import sentencepiece
import torch

from draftline.prompts.encoder import PromptEncoder
from draftline.prompts.inputs import PromptInput
from draftline.textfiles import read_json
from tests.support.engine import run, start_engine
from tests.support.tiny_models import longrope
from tests.support.tiny_tokenizers import CORPUS
from tests.support.tiny_vision import VOCAB, image_file, picture, tiny, write_json
from tests.vision.original_layouts import write_original_internvl

PIECES = 380
TURN_TOKENS = ["<|endoftext|>", "<|assistant|>", "<|system|>", "<|end|>", "<|user|>"]
ADDED = {token: id_ for id_, token in enumerate([*TURN_TOKENS, "<img>", "</img>", "<IMG_CONTEXT>"], PIECES)}
IMAGE = picture(90, 50)
WITH_LINE_BREAKS = (
    "{% for message in messages %}{{ '<|' + message.role + '|>\n' + message.content + '<|end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>\n' }}{% endif %}"
)


def write_checkpoint(folder, template):
    write_original_internvl(folder, "internvl_phi3", template="phi3-chat")
    config = read_json(folder / "config.json")
    del config["llm_config"]["rope_parameters"]
    config["llm_config"] |= longrope(16, 256, "su")[1] | {"eos_token_id": ADDED["<|endoftext|>"]}
    write_json(folder / "config.json", config)
    for file in ("tokenizer.json", "chat_template.jinja"):
        (folder / file).unlink()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_prefix=folder / "tokenizer",
        model_type="bpe",
        vocab_size=PIECES,
        byte_fallback=True,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    write_json(folder / "added_tokens.json", ADDED)
    added = {id_: {"content": text, "special": True, "rstrip": text in TURN_TOKENS[1:]} for text, id_ in ADDED.items()}
    names = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    write_json(folder / "tokenizer_config.json", names | {"added_tokens_decoder": added, "legacy": False})


@pytest.mark.parametrize("template", [None, WITH_LINE_BREAKS], ids=["supplied", "own"])
def test_a_chat_with_a_picture_gives_the_ids_of_transformers(tmp_path, template):
    write_checkpoint(tmp_path, template)
    pieces = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))

    def ids_of(part):  # No space goes before a text that follows a control token, so a rare letter takes it.
        return [ADDED[part]] if part in ADDED else pieces.encode(f"龘{part}")[len(pieces.encode("龘")) :]

    oracle = tiny("internvl_phi3")
    tiles = oracle.processor.image_processor(IMAGE, crop_to_patches=True, return_tensors="pt").pixel_values
    # A turn's token takes the line break after it.
    parts = ["<|system|>", "Be brief.", "<|end|>", "<|user|>", "<img>", *["<IMG_CONTEXT>"] * 4 * len(tiles), "</img>"]
    parts += ["\nWhat is this?", "<|end|>", "<|assistant|>"]
    ids = [1, *(id_ for part in parts for id_ in ids_of(part))]
    model = copy.deepcopy(oracle.model)
    model.config.image_token_id = ADDED["<IMG_CONTEXT>"]
    options = {"do_sample": False, "eos_token_id": None, "suppress_tokens": list(range(PIECES + len(ADDED), VOCAB))}
    expected = model.generate(torch.tensor([ids]), pixel_values=tiles, max_new_tokens=24, **options)[0, -24:].tolist()

    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is this?"}]
    with start_engine(tmp_path, "ngram") as engine:
        prompt = PromptEncoder(engine.settings).encode(
            PromptInput(messages=json.dumps(chat), images=[image_file(IMAGE)])
        )
        assert prompt.ids.tolist() == ids
        assert [run(engine, prompt, 24, num_draft_tokens=count).ids for count in (0, 2, 5)] == [expected] * 3
        assert engine.max_context == 256
        assert set(engine.tokenizer.end_ids) == {2, ADDED["<|endoftext|>"], ADDED["<|end|>"]}
