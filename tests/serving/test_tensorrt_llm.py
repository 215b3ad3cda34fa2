"""The calls that TensorRT-LLM's clients make, with their defaults."""

import numpy as np
import pytest

from tests.support.tiny_models import oracle_ids
from tests.support.tiny_vision import VOCAB

PROMPT = "The ferry leaves at"
NO_WORDS = np.zeros((1, 2, 0), np.int32)


def text_level(server, model, **inputs):
    (response,) = server.stream(model, **{"text_input": PROMPT, "max_tokens": 20} | inputs)
    return response


@pytest.mark.parametrize("model", ["ensemble", "tensorrt_llm_bls"])
def test_the_prompt_is_echoed_and_a_temperature_alone_stays_greedy(server, target, model):
    prompt = target.tokenizer.encode(PROMPT)
    ids = prompt + oracle_ids(target.text, prompt, 20, **target.options)
    empty = {"embedding_bias_words": np.empty((1, 0), object), "embedding_bias_weights": np.empty((1, 0), np.float32)}
    response = text_level(server, model, temperature=5, end_id=-1, stream=False, beam_width=1, stop_words=[""], **empty)
    assert response["output_ids"].tolist() == [[ids]]
    assert response["text_output"].tolist() == [target.tokenizer.decode(ids, skip_special_tokens=True).encode()]
    assert (response["generation_logits"].shape, response["context_logits"].shape) == ((1, 1, 1, 1), (1, 1, 1))
    assert (response["cum_log_probs"].shape, response["output_log_probs"].shape) == ((1, 1), (1, 1, 1))
    without = text_level(server, model, end_id=-1, exclude_input_in_output=True)
    assert without["output_ids"].tolist() == [[ids[len(prompt) :]]]


def test_sampling_parameters_reach_the_engine_by_both_models_and_spellings(server):
    answers = []
    for seed in (0, 1, 2):
        new = text_level(server, "ensemble", top_k=40, temperature=5, seed=seed, num_draft_tokens=0)
        old = text_level(server, "tensorrt_llm_bls", top_k=40, temperature=5, random_seed=seed, num_draft_tokens=3)
        assert new["output_ids"].tolist() == old["output_ids"].tolist()
        answers.append(new["output_ids"].tobytes())
    assert len(set(answers)) == 3
    assert text_level(server, "ensemble", top_k=40, temperature=5)["output_ids"].tobytes() == answers[0]


@pytest.mark.parametrize("drafts", [2, 5])
@pytest.mark.parametrize("with_logits", [False, True])
def test_a_client_that_drives_the_draft_loop_gets_the_ensembles_text(server, target, drafts, with_logits):
    prepared = server.infer("preprocessing", QUERY=PROMPT, REQUEST_OUTPUT_LEN=20, BAD_WORDS_DICT=["the"])
    shared = {"bad_words_list": prepared["BAD_WORDS_IDS"], "stop_words_list": prepared["STOP_WORDS_IDS"]}
    shared |= {"pad_id": prepared["OUT_PAD_ID"], "end_id": -1, "temperature": 1, "repetition_penalty": 1.2}
    ids, accepted = prepared["INPUT_ID"][0].tolist(), []
    end = len(ids) + 20
    while len(ids) < end:
        call = shared | {"input_ids": ids, "input_lengths": len(ids)}
        if count := min(drafts, end - len(ids) - 1):
            drafted = server.infer(
                "tensorrt_llm_draft", request_output_len=count, return_generation_logits=with_logits, **call
            )
            call["draft_input_ids"] = drafted["output_ids"][:, 0, len(ids) :]
            call |= {"draft_logits": drafted["generation_logits"][:, 0]} if with_logits else {}
        verified = server.infer("tensorrt_llm", request_output_len=count + 1, **call)
        accepted.append(verified["sequence_length"].item() - len(ids) - 1)
        ids = verified["output_ids"][0, 0].tolist()
    extras = {name.upper(): verified[name] for name in ("cum_log_probs", "context_logits", "generation_logits")}
    decoded = server.infer("postprocessing", TOKENS_BATCH=[[*ids, 7, 7]], SEQUENCE_LENGTH=[len(ids)], **extras)
    control = text_level(server, "ensemble", num_draft_tokens=0, bad_words=["the"], end_id=-1, repetition_penalty=1.2)
    assert decoded["OUTPUT"].tolist() == control["text_output"].tolist()
    assert 0 < max(accepted) <= drafts


def test_the_draft_front_serves_the_draft_models_weights(server, target):
    ids = target.tokenizer.encode(PROMPT)
    expected = oracle_ids(target.draft, ids, 40, **target.options)
    assert expected != oracle_ids(target.text, ids, 40, **target.options)
    response = server.infer("tensorrt_llm_draft", input_ids=ids, request_output_len=40)
    assert response["output_ids"].tolist() == [[ids + expected]]


def test_the_token_level_stops_only_at_a_given_end_id(server):
    end = server.infer("preprocessing", QUERY="x")["OUT_END_ID"].item()
    bias = np.zeros((1, VOCAB), np.float32)
    bias[0, end] = 100
    inputs = {"input_ids": [5, 6], "request_output_len": 3, "embedding_bias": bias, "stop_words_list": NO_WORDS}
    assert server.infer("tensorrt_llm", **inputs)["output_ids"].tolist() == [[[5, 6, end, end, end]]]
    assert server.infer("tensorrt_llm", end_id=end, **inputs)["output_ids"].tolist() == [[[5, 6]]]
    assert server.infer("orchestrator_unary", **inputs)["output_ids"].tolist() == [[[5, 6]]]


def test_a_unary_batch_is_one_padded_response(server, target):
    rows, counts = [[5, 6, 7], [9]], [2, 3]
    response = server.infer(
        "tensorrt_llm",
        input_ids=np.array([[5, 6, 7], [9, 0, 0]], np.int32),
        input_lengths=np.array([[3], [1]], np.int32),
        request_output_len=np.array([[2], [3]], np.int32),
    )
    first, second = (
        row + oracle_ids(target.text, row, n, **target.options) for row, n in zip(rows, counts, strict=True)
    )
    assert response["output_ids"].tolist() == [[first], [[*second, -1]]]
    assert response["sequence_length"].tolist() == [[5], [4]]
    assert response["finish_reason"].tolist() == [[b"length"], [b"length"]]


@pytest.mark.parametrize("model", ["ensemble", "tensorrt_llm_bls"])
def test_a_decoupled_batch_answers_each_row_as_if_alone(server, photo, model):
    rows = [("Hi", [photo, photo]), (PROMPT, [b"", b""]), ("What is it?", [photo, b""])]
    responses = server.stream(
        model,
        text_input=np.array([[text] for text, _ in rows], object),
        image=np.array([images for _, images in rows], object),
        max_tokens=np.full((3, 1), 5, np.int32),
    )
    by_row = {response["batch_index"].item(): response["output_ids"].tolist() for response in responses}
    for index, (text, images) in enumerate(rows):
        alone = text_level(server, model, text_input=text, image=images, max_tokens=5)
        assert by_row[index] == alone["output_ids"].tolist()


def test_preprocessing_pads_a_batch(server, target):
    words = np.array([["the END", "z"], ["", ""]], object)
    prepared = server.infer("preprocessing", QUERY=np.array([["héllo"], ["x"]], object), STOP_WORDS_DICT=words)
    long, short = (target.tokenizer.encode(text) for text in ("héllo", "x"))
    assert prepared["INPUT_ID"].tolist() == [long, short + [prepared["OUT_PAD_ID"][1, 0]] * (len(long) - 1)]
    assert prepared["REQUEST_INPUT_LEN"].tolist() == [[len(long)], [1]]
    (ids, ends), (no_ids, no_ends) = prepared["STOP_WORDS_IDS"].tolist()
    assert ids[: ends[0]] == target.tokenizer.encode("the END")
    assert (set(no_ids), set(no_ends)) == ({0}, {-1})
    assert server.infer("postprocessing", TOKENS_BATCH=[long])["OUTPUT"].tolist() == ["héllo".encode()]


def test_performance_outputs(server):
    asked = dict.fromkeys(["return_perf_metrics", "return_num_input_tokens", "return_num_output_tokens"], True)
    inputs = {"text_input": "a prompt that fills a few blocks " * 4, "end_id": -1, "num_draft_tokens": 3} | asked
    _, again = (text_level(server, "tensorrt_llm_bls", **inputs) for _ in range(2))
    values = {name: array.item() for name, array in again.items() if array.shape == (1, 1)}
    times = [values[f"{event}_time_ns"] for event in ("arrival", "first_scheduled", "first_token", "last_token")]
    assert times == sorted(set(times))
    assert values["acceptance_rate"] == pytest.approx(
        values["total_accepted_draft_tokens"] / values["total_draft_tokens"]
    )
    assert 0 < values["kv_cache_reused_blocks"] < values["kv_cache_alloc_total_blocks"]
    assert (values["num_output_tokens"], values["sequence_length"]) == (20, values["num_input_tokens"] + 20)


def test_a_stream_joins_to_the_whole_text_or_accumulates_it(server):
    inputs = {"text_input": PROMPT, "max_tokens": 100, "end_id": -1, "num_draft_tokens": 0}
    whole = text_level(server, "ensemble", **inputs)["text_output"].item()
    pieces = [response["text_output"].item() for response in server.stream("ensemble", stream=True, **inputs)]
    growing = server.stream("ensemble", stream=True, accumulate_tokens=True, **inputs)
    assert b"".join(pieces) == whole == growing[-1]["text_output"].item()
    assert len(growing) > 1 and all(whole.startswith(response["text_output"].item()) for response in growing)
