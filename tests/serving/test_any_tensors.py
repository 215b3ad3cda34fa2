"""Whatever tensors Triton lets through are answered or refused. The `server` fixture checks that nothing leaks."""

from collections import Counter
from random import Random

import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from draftline.serving.protocol.catalog import MODELS
from draftline_client.tensors import DTYPES, REFUSED
from tests.support.server import tensors
from tests.support.tiny_vision import HIDDEN, image_file, picture

INT_MAX = 2**31 - 1
USUAL = {"INT32": [0, 1, 2, 3, 5], "UINT64": [0, 1], "UINT8": [0, 255], "BOOL": [False, True]}
USUAL |= dict.fromkeys(("FP16", "FP32"), (0, 0.5, 1))
ODD = {
    "INT32": [-1, -2, 400, 2047, 2048, INT_MAX, -INT_MAX - 1],
    "UINT64": [2**63, 2**64 - 1],
    "FP16": [-1, 6e4, np.inf, -np.inf, np.nan],
    "FP32": [-1, 2, 1e-45, 3e38, -3e38, np.inf, -np.inf, np.nan],
}
TEXTS = [b"", b"a", b"Hello <image>", b"\xff", b"\0", b"{}", b"[]", b'["a"]', b"null", b"json", b"regex", b"choice"]
TEXTS += [b"required", b"generated", b"data:,", b'[{"role": "user", "content": "Hi"}]', image_file(picture(9, 9))]
SIZES = {"H": [HIDDEN] * 5 + [1], "L": [3] * 5 + [1, 4], "h": [1, 48], "w": [1, 48]}
LEFT_OUT = {"max_tokens", "request_output_len", "open_feed", *(tensor.name for tensor in REFUSED)}
"""Answers stay short, and every call ends."""


def draw(tensor, entries, sizes, draws):
    shape = [entries, *(int(dim) if dim.isdigit() else sizes(dim) for dim in tensor.dims.split())]
    if tensor.datatype == "BYTES":
        return np.array(draws.choices(TEXTS, k=np.prod(shape)), object).reshape(shape)
    random = np.random.default_rng(draws.getrandbits(32))
    values = random.choice(np.array(USUAL[tensor.datatype], DTYPES[tensor.datatype]), shape)
    if values.size and tensor.datatype in ODD and draws.random() < 0.4:
        values.flat[draws.randrange(values.size)] = draws.choice(ODD[tensor.datatype])
    return values


def any_request(model, vocab_size, draws):
    """A good prompt, and a few tensors that stand near each other in the table, since those work together."""
    declared = [tensor for tensor in MODELS[model].inputs if tensor.datatype != "BF16"]
    by_name, entries, kept = {tensor.name: tensor for tensor in declared}, draws.choice([1, 1, 1, 2]), {}

    def sizes(dim):
        size = draws.choice([vocab_size, vocab_size, 3] if dim == "V" else SIZES.get(dim, [0, 1, 1, 2, 3]))
        return kept.setdefault(dim, size) if draws.random() < 0.9 else size

    prompts = {
        "text_input": np.full((entries, 1), b"Hello", object),
        "QUERY": np.full((entries, 1), b"Hello", object),
        "messages": np.full((entries, 1), TEXTS[-2], object),
        "input_ids": np.full((entries, 3), 5, np.int32),
        "input_embeds": np.ones((entries, 3, HIDDEN), np.float32),
    }
    inputs = {name: draw(by_name[name], entries, sizes, draws) for name in MODELS[model].required}
    if offered := [name for name in prompts if name in by_name]:
        source = draws.choice(offered)
        inputs[source] = prompts[source]
    for _ in range(draws.randint(1, 2)):
        start = draws.randrange(len(declared))
        for tensor in declared[start : start + draws.randint(1, 3)]:
            if tensor.name not in LEFT_OUT:
                inputs[tensor.name] = draw(tensor, entries, sizes, draws)
    return inputs | ({"max_tokens": np.full((entries, 1), 3, np.int32)} if "max_tokens" in by_name else {})


@pytest.mark.parametrize(
    ("model", "count"),
    [
        ("orchestrator_unary", 400),
        ("preprocessing", 100),
        ("embedding_fuser", 100),
        ("postprocessing", 30),
        ("vision_encoder", 30),
        ("projector", 30),
    ],
)
def test_any_tensors_are_answered_or_refused(server, model, count):
    draws, outcomes, faults = Random(model), Counter(), []
    before, vocab_size = server.client.generate("Hello", max_tokens=8), server.client.status()["vocab_size"]
    with triton.InferenceServerClient(server.url) as client:
        for _ in range(count):
            inputs = any_request(model, vocab_size, draws)
            try:
                client.infer(model, tensors(model, inputs), client_timeout=120)
                outcomes["answered"] += 1
            except InferenceServerException as error:
                outcomes["refused"] += 1
                if error.status() != "StatusCode.INVALID_ARGUMENT":
                    faults.append((error.message(), inputs))
    assert not faults
    assert outcomes["refused"] and (outcomes["answered"] or "image_layout" in MODELS[model].required)
    assert server.client.generate("Hello", max_tokens=8).token_ids == before.token_ids
