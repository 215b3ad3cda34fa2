"""A bad request gets INVALID_ARGUMENT and the name of its input. The `server` fixture checks that nothing leaks."""

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from draftline_client import InvalidRequestError
from tests.support.tiny_vision import HIDDEN

ROWS = np.zeros((1, 3, HIDDEN), np.float32)
NO_TEXT = {"text_input": None}
CASES = [
    ({"max_tokens": 0}, "max_tokens"),
    ({"num_draft_tokens": 1000}, "num_draft_tokens must be from 0 to 8"),
    ({"temperature": float("nan")}, "temperature"),
    ({"top_p": 1.5}, "top_p"),
    ({"top_k": -1}, "top_k"),
    ({"beam_width": 0}, "beam_width"),
    ({"num_return_sequences": 10**9}, "num_return_sequences .*limits.max_sequences"),
    ({"end_id": 10**6}, "end_id"),
    ({"penalty_scope": "some"}, "penalty_scope"),
    ({"seed": 1, "random_seed": 1}, "seed .*are one input"),
    ({"text_input": b"\xff\xfe"}, "text_input must be UTF-8"),
    ({"text_input": "a " * 20_000}, "text_input .*limits.max_prompt_bytes"),
    ({"text_input": "a1" * 3000}, r"\d{4} tokens, but the context holds 2048"),
    (NO_TEXT, "exactly one of text_input"),
    ({"input_ids": [1]}, "exactly one of text_input"),
    (NO_TEXT | {"messages": "[{"}, "messages"),
    (NO_TEXT | {"input_ids": [10**6]}, "input_ids"),
    (NO_TEXT | {"input_ids": [1, 2], "input_lengths": 3}, "input_lengths"),
    (NO_TEXT | {"input_embeds": ROWS[..., 1:]}, rf"input_embeds must have shape \[L, {HIDDEN}\]"),
    (NO_TEXT | {"input_embeds": ROWS + np.nan}, "input_embeds .*finite"),
    (NO_TEXT | {"input_embeds": ROWS, "input_ids": [1, 2]}, "input_ids|input_embeds"),
    (NO_TEXT | {"input_embeds": ROWS, "input_embeds_fp16": ROWS.astype(np.float16)}, "only one of input_embeds"),
    (NO_TEXT | {"input_embeds": ROWS, "image_features": ROWS}, "cannot be combined with image_features"),
    ({"image": [b"\0no picture"]}, "image 1"),
    ({"text_input": "<image><image>"}, "2 image markers"),
    ({"image_url_input": ["file:///picture.png"]}, "image_url_input"),
    ({"embedding_overlay": "../mood"}, "embedding_overlay .*not a path"),
    ({"embedding_overlay": "unknown"}, "embedding_overlay"),
    ({"embedding_override_ids": [1]}, "embedding_override_rows"),
    ({"stop_words": list("abcdefghi")}, "stop_words .*limits.max_words"),
    ({"bad_words": ["x" * 17]}, "bad_words .*limits.max_word_length"),
    ({"stop_token_ids": np.full((1, 2**20 + 1), -1, np.int32)}, "stop_token_ids may have 1048576 entries"),
    ({"stop_words_list": [[1, 2], [5, -1]]}, "stop_words_list"),
    ({"embedding_bias": [1.0, 2.0]}, "embedding_bias must have"),
    ({"embedding_bias_words": ["a", "b"], "embedding_bias_weights": [1.0]}, "embedding_bias_weights"),
    ({"guided_decoding_guide_type": "xml"}, "guided_decoding_guide_type"),
    ({"guided_decoding_guide_type": "regex", "guided_decoding_guide": "("}, "guided_decoding_guide"),
    ({"draft_logits": ROWS}, "draft_logits must come with"),
    ({"draft_input_ids": [1], "use_draft_logits": True}, "needs draft_logits"),
    ({"return_generation_logits": True, "max_tokens": 1000}, "limits.max_logits_bytes"),
    ({"lora_task_id": 1}, "lora_task_id is not supported"),
    ({"decoder_text_input": "x"}, "decoder_text_input is not supported"),
]


@pytest.mark.parametrize(("changes", "reason"), CASES, ids=[reason for _, reason in CASES])
def test_a_bad_input_is_named(server, changes, reason):
    inputs = {"text_input": "Hello", "max_tokens": 2} | changes
    inputs = {name: value for name, value in inputs.items() if value is not None}
    with pytest.raises(InferenceServerException, match=reason) as unary:
        server.infer("orchestrator_unary", **inputs)
    assert unary.value.status() == "StatusCode.INVALID_ARGUMENT"
    with pytest.raises(InferenceServerException, match=f"INVALID_ARGUMENT: .*({reason})"):
        server.stream("ensemble", **inputs)


@pytest.mark.parametrize(
    ("model", "inputs", "reason"),
    [
        ("tensorrt_llm", {"input_ids": [1], "streaming": True}, "stream needs a decoupled model"),
        ("postprocessing", {"TOKENS_BATCH": [[1, 2]], "SEQUENCE_LENGTH": [3]}, "SEQUENCE_LENGTH"),
        ("preprocessing", {"QUERY": "a", "text_input": "b"}, "QUERY cannot be combined"),
        ("preprocessing", {"text_input": "b", "END_ID": 1}, "END_ID must come with QUERY"),
        ("vision_encoder", {"image_layout": [[1, 9, 1, 1]]}, "pixel_values"),
        ("vision_encoder", {"image": [b"a", b"b"]}, "send one picture.*got 2"),
        ("vision_encoder", {"image": [b"a"], "image_layout": [[1, 9, 1, 1]]}, "got image_layout as well"),
        ("vision_encoder", {"image": [b"\0"], "image_number": 3}, "image 3 must be a JPEG"),
        ("projector", {"raw_vision_features": [[[1, 2, 3]]], "image_layout": [[1, 9, 0, 0]]}, "4 bytes a value"),
        ("embedding_fuser", {"raw_image_rows": [[[0] * 4]], "image_features": [[0]]}, "one form only"),
        ("target_model", {"control": np.ones(4, np.uint8)}, "control"),
    ],
)
def test_the_other_models_name_bad_inputs_too(server, model, inputs, reason):
    with pytest.raises(InferenceServerException, match=reason) as refusal:
        server.infer(model, **inputs)
    assert refusal.value.status() == "StatusCode.INVALID_ARGUMENT"


def test_a_bad_row_ends_its_whole_batch(server):
    inputs = {"input_ids": np.array([[5], [10**6]], np.int32), "request_output_len": np.full((2, 1), 2000, np.int32)}
    before = server.client.status()["generated_tokens"]
    with pytest.raises(InferenceServerException, match="input_ids"):
        server.infer("tensorrt_llm", **inputs)
    assert server.client.status()["generated_tokens"] - before < 1000


def test_a_running_request_is_not_touched_by_bad_ones(client):
    options = {"max_tokens": 150, "ignore_eos": True}
    with client.stream("Hello", **options) as running:
        next(running)
        with pytest.raises(InvalidRequestError, match=r"^image 1 must be"):
            client.generate("Hello", images=[b"\0"])
        assert running.answer().token_ids == client.generate("Hello", **options).token_ids
