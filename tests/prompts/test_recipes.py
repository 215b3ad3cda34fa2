"""Runs the code and the settings in docs/embeddings.md, on tiny models."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from draftline.config import load_settings
from draftline.local import LocalEngine
from draftline.plugins import load_plugin
from draftline.prompts.encoder import PromptEncoder
from draftline.prompts.inputs import PromptInput
from tests.support.image import ROOT
from tests.support.server import Server
from tests.support.tiny_vision import HIDDEN, generate, picture, randomised, tiny, user_message
from tests.vision.original_layouts import write_original_llava

SMALL = {"target_device": "cpu", "draft": "ngram", "engine.kv_cache_gib": 0.25}


def recipe(title):
    """The code blocks of the section whose heading has `title`."""
    sections = (ROOT / "docs" / "embeddings.md").read_text().split("\n## ")
    (section,) = (text for text in sections if text.startswith(f"Recipe: {title}"))
    return re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)


def run(code, **names):
    exec(code, names)
    return names


def assert_begins(expected, answer):
    """The oracle runs on past an end token."""
    assert len(answer.token_ids) > 8
    assert answer.token_ids == expected[: len(answer.token_ids)]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_internvl():
    (code,) = recipe("InternVL")
    oracle, images = tiny("internvl"), [picture(70, 40, seed) for seed in (3, 4)]
    images[0].save("before.png")
    images[1].save("after.png")
    image_id = oracle.model.config.image_token_id

    with Server(oracle.folder, "ngram", colocate=True) as server:
        names = run(code, client=server.client, image_token_id=image_id)

    inputs = oracle.inputs(user_message(None, None, "What changed?"), images)
    rows = oracle.decoder_inputs(inputs)["inputs_embeds"]
    assert_begins(generate(oracle, 32, inputs_embeds=rows, repetition_penalty=1.2), names["answer"])
    blended = 0.9 * rows + 0.1 * oracle.model.get_input_embeddings().weight[image_id]
    mixed = torch.where(inputs["input_ids"][..., None] == image_id, blended, rows)
    ends = oracle.processor.tokenizer.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"])
    search = {"num_beams": 2, "length_penalty": 0.0, "eos_token_id": ends, "renormalize_logits": True}
    beam = generate(oracle, 32, inputs_embeds=mixed, **search)
    assert names["mixed"].token_ids == [id_ for id_ in beam if id_ not in ends]


def test_own_llava(tmp_path):
    toml, code = recipe("your own LLaVA")
    Path("draftline.toml").write_text(toml)
    shutil.copy(ROOT / "examples" / "conv_projector" / "projector.py", tmp_path)
    options = {"tower_width": 32, "hidden_size": HIDDEN, "stride": 2}
    projector = randomised(lambda: load_plugin(f"{tmp_path}/projector.py:ConvProjector")(**options))
    Path("my-llava").mkdir()
    write_original_llava(Path("my-llava"), with_tower=True, projector=projector.state_dict(), mm_projector_type="conv")
    picture(50, 40).save("photo.png")
    sizes = {"vision.projector_options": options, "vision.image_rows": 4}
    settings = load_settings(tmp_path / "draftline.toml", SMALL | sizes)

    with LocalEngine(settings) as client:
        answer = run(code, client=client)["answer"]

    oracle = tiny("llava")
    pixels = oracle.processor.image_processor(picture(50, 40), return_tensors="pt").pixel_values
    patches = oracle.model.model.vision_tower(pixels, output_hidden_states=True).hidden_states[-2][:, 1:]
    given = PromptInput(text="What is in this picture?", images=[Path("photo.png").read_bytes()])
    ids = torch.from_numpy(PromptEncoder(settings).encode(given).ids)
    rows = oracle.model.get_input_embeddings()(ids.clamp(min=0))
    rows[ids < 0] = projector(patches)[0]
    assert_begins(generate(oracle, 32, inputs_embeds=rows[None]), answer)


def test_memory_and_personas(tmp_path):
    toml, hook, code = recipe("memory and personas")
    Path("draftline.toml").write_text(toml)
    Path("drift.py").write_text(hook)
    Path("overlays").mkdir()
    oracle = tiny("byte_level")
    shifts = np.random.default_rng(0).normal(scale=3, size=(3, HIDDEN)).astype(np.float32)

    with LocalEngine(load_settings(tmp_path / "draftline.toml", SMALL | {"model": str(oracle.folder)})) as client:
        answer = run(code, client=client, persona_shift=shifts[:2], memory_shift=shifts[2:])["answer"]
        unedited = client.generate("The ferry leaves at", max_tokens=32)

    table = oracle.model.get_input_embeddings().weight.index_add(0, torch.tensor([381, 384, 384]), torch.tensor(shifts))
    drift, ids = run(hook)["drift"], oracle.processor.encode("The ferry leaves at")
    for _ in range(32):
        rows = drift(torch.tensor(ids), torch.arange(len(ids)), table[ids])
        ids += generate(oracle, 1, inputs_embeds=rows[None])
    assert_begins(ids[-32:], answer)
    assert answer.token_ids != unedited.token_ids
