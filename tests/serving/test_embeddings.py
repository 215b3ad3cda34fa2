"""Rows of every kind cross the wire intact, by every route."""

import json
import struct
import urllib.request

import numpy as np
import pytest
import safetensors.torch
import torch
import tritonclient.grpc as triton

from draftline_client import Client
from tests.support.tiny_models import oracle_ids
from tests.support.tiny_vision import HIDDEN, VOCAB, picture

IDS = [40, 41, 300, 17, 256]
SHORT = {"max_tokens": 8, "ignore_eos": True}


def random_rows(count, seed=0):
    return torch.randn(count, HIDDEN, generator=torch.Generator().manual_seed(seed))


@pytest.fixture
def answer_to(target):
    return lambda rows: oracle_ids(target.text, embeds=rows.float(), count=8, **target.options)


@pytest.fixture
def table(target):
    return target.text.get_input_embeddings().weight


@pytest.fixture(params=["orchestrator", "ensemble"])
def routed(request, server):
    with Client(server.url, model=request.param) as client:
        yield client


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("length", [1, 9])
def test_embeddings_in_each_dtype(routed, answer_to, dtype, length):
    rows = random_rows(length).to(dtype)
    assert routed.generate(input_embeds=rows, **SHORT).token_ids == answer_to(rows)


def test_bfloat16_bits_survive(client):
    rows = random_rows(1).bfloat16()
    rows[0, :2] = torch.tensor([70000, 1e-20])
    assert np.array_equal(client.encode(input_embeds=rows)["input_embeds"], rows.float().numpy())


def test_what_encode_returns_gives_the_same_answer(routed, photo):
    encoded = routed.encode("What is this?", images=[photo])
    direct = routed.generate("What is this?", images=[photo], **SHORT).token_ids
    assert routed.generate(**encoded, **SHORT).token_ids == direct
    encoded["input_embeds"][-3:] *= -1
    assert routed.generate(**encoded, **SHORT).token_ids != direct


def test_each_stage_can_be_called_alone(server, photo):
    prepared = server.infer("preprocessing", text_input="What is this?", image=[photo])
    layout = {"image_layout": prepared["image_layout"]}
    seen = server.infer("vision_encoder", pixel_values=prepared["pixel_values"], **layout)
    projected = server.infer("projector", **seen, **layout)
    fused = server.infer("embedding_fuser", input_ids=prepared["input_ids"], **projected)
    encoded = server.infer("encode", text_input="What is this?", image=[photo])
    assert np.array_equal(fused["input_embeds"], encoded["input_embeds"])
    answers = [server.infer("orchestrator_unary", **inputs, max_tokens=4) for inputs in (fused, encoded)]
    assert np.array_equal(answers[0]["output_ids"], answers[1]["output_ids"])


def test_the_short_way_through_the_stages_gives_the_rows_of_the_ensemble(server, photo):
    encoded = server.infer("encode", text_input="What is this?", image=[photo])
    prepared = server.infer("preprocessing", text_input="What is this?", image=[photo])
    seen = server.infer("vision_encoder", image=[photo])
    fused = server.infer("embedding_fuser", input_ids=prepared["input_ids"], raw_image_rows=seen["raw_image_rows"])
    assert np.array_equal(seen["image_layout"], prepared["image_layout"])
    assert np.array_equal(fused["raw_embeds"].view(np.float32)[0], encoded["input_embeds"])


def test_features_tables_and_weights_are_fused(routed, table, answer_to):
    features = random_rows(2).half().float()
    spliced = answer_to(torch.cat([table[IDS[:2]], features, table[IDS[2:]]]))
    assert (
        routed.generate(input_ids=[*IDS[:2], -1, -1, *IDS[2:]], image_features=features, **SHORT).token_ids == spliced
    )
    fake_ids = [*IDS[:2], VOCAB + 1, VOCAB, *IDS[2:]]
    assert routed.generate(input_ids=fake_ids, prompt_embedding_table=features.flip(0), **SHORT).token_ids == spliced
    weights, features = torch.linspace(0, 1, 5), random_rows(5)
    mixed = routed.generate(
        input_ids=IDS, image_features=features, text_weights=weights, feature_weights=1 - weights, **SHORT
    )
    assert mixed.token_ids == answer_to(weights[:, None] * table[IDS] + (1 - weights[:, None]) * features)


@pytest.mark.parametrize("with_image", [False, True])
def test_edits_by_tensor_and_by_overlay(routed, overlays, photo, with_image):
    prompt = {"prompt": "the ferry", "images": [photo] * with_image}
    encoded = routed.encode(**prompt)
    replaced, shifted = (int(id_) for id_ in encoded["input_ids"][-2:])
    rows = random_rows(2)
    edits = {"override_ids": torch.tensor([replaced]), "override_rows": rows[:1].clone()}
    edits |= {"add_ids": torch.tensor([shifted]), "add_rows": rows[1:].clone()}
    safetensors.torch.save_file(edits, overlays / "mood.safetensors")
    by_tensor = {f"embedding_{name}": value for name, value in edits.items()}
    encoded["input_embeds"][encoded["input_ids"] == replaced] = rows[0].numpy()
    encoded["input_embeds"][encoded["input_ids"] == shifted] += rows[1].numpy()
    expected = routed.generate(**encoded, **by_tensor, **SHORT).token_ids
    assert routed.generate(**prompt, **by_tensor, **SHORT).token_ids == expected
    assert routed.generate(**prompt, embedding_overlay="mood", **SHORT).token_ids == expected
    assert routed.generate(**prompt, **SHORT).token_ids != expected


def test_decoded_and_normalised_pixels(server, photo):
    def ids(**image):
        return server.infer("orchestrator_unary", text_input="Hi", max_tokens=6, **image)["output_ids"].tolist()

    assert ids(image_bytes_input=np.array(picture(100, 70))[None, None]) == ids(image=[photo])
    tile = np.random.default_rng(0).normal(size=(1, 1, 3, 48, 48)).astype(np.float16)
    (through_ensemble,) = server.stream("ensemble", text_input="Hi", max_tokens=6, image_input=tile)
    assert ids(image_input=tile) == through_ensemble["output_ids"].tolist() != ids(image_input=-tile)


def test_shared_memory_carries_large_inputs_and_is_given_back(server, answer_to):
    rows = random_rows(300)
    with Client(server.url, shared_memory=True) as client, triton.InferenceServerClient(server.url) as plain:
        assert client.generate(input_embeds=rows.numpy(), **SHORT).token_ids == answer_to(rows)
        with client.stream(input_embeds=rows, max_tokens=1500, ignore_eos=True) as stream:
            next(stream)
            (region,) = plain.get_system_shared_memory_status().regions.values()
            assert region.byte_size == rows.nbytes
        client.close()
        assert not plain.get_system_shared_memory_status().regions


def test_http_infer_takes_binary_bfloat16(server, answer_to):
    rows = random_rows(4).bfloat16()
    data = rows.view(torch.int16).numpy().tobytes() + struct.pack("<2i", 8, -1)
    declared = [("input_embeds_bf16", "BF16", [1, 4, HIDDEN], rows.nbytes)]
    declared += [(name, "INT32", [1, 1], 4) for name in ("max_tokens", "end_id")]
    inputs = [
        {"name": name, "datatype": datatype, "shape": shape, "parameters": {"binary_data_size": size}}
        for name, datatype, shape, size in declared
    ]
    header = json.dumps({"inputs": inputs, "outputs": [{"name": "output_ids"}]}).encode()
    url = f"{server.http_url}/v2/models/orchestrator_unary/infer"
    request = urllib.request.Request(url, header + data, {"Inference-Header-Content-Length": len(header)})
    with urllib.request.urlopen(request) as response:
        assert json.load(response)["outputs"][0]["data"] == [-1] * 4 + answer_to(rows)
