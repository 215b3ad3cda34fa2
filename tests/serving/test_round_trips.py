"""Small tensors that Triton's Python backend has been known to spoil."""

import numpy as np
import pytest


def test_ids_and_text_come_back_exactly(server):
    assert server.infer("encode", given_input_ids=[3, 1, 4])["input_ids"].tolist() == [[3, 1, 4]]
    answer = server.infer("orchestrator_unary", text_input="héllo", max_tokens=1)
    assert answer["text_output"].item().startswith("héllo".encode())


@pytest.mark.parametrize("model", ["orchestrator_unary", "tensorrt_llm_bls"])
def test_one_row_of_logits_crosses_between_models_intact(server, model):
    inputs = {"input_ids": [3, 1, 4], "max_tokens": 1, "end_id": -1, "return_generation_logits": True}
    (direct,) = server.stream("orchestrator", **inputs)
    (relayed,) = server.stream(model, **inputs)

    assert direct["generation_logits"].shape[:3] == (1, 1, 1) and direct["generation_logits"].any()
    assert np.array_equal(relayed["generation_logits"], direct["generation_logits"])


def test_a_unary_front_tells_a_status_from_an_error(server):
    assert server.infer("orchestrator_unary", return_status=True)["status"].item().startswith(b'{"model"')
    assert list(server.infer("orchestrator_unary", outputs=["text_output"], text_input="Hi")) == ["text_output"]
