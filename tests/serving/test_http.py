"""`/generate` from curl, and the metrics port."""

import base64
import json
import shutil
import subprocess

import pytest

from tests.support.server import wait_for


def curl(server, route, **body):
    """The status and the body."""
    if not shutil.which("curl"):
        pytest.skip("needs curl")
    command = [
        "curl",
        "-sN",
        "--noproxy",
        "*",
        "-w",
        "%{http_code}",
        f"{server.http_url}/v2/models/{route}",
        "-d",
        "@-",
    ]
    output = subprocess.run(command, input=json.dumps(body).encode(), capture_output=True, check=True).stdout
    return int(output[-3:]), output[:-3].decode()


@pytest.mark.parametrize("model", ["orchestrator", "orchestrator_unary", "ensemble", "tensorrt_llm_bls"])
def test_generate_takes_a_base64_image(server, photo, model):
    body = {"text_input": "Hi", "image": base64.b64encode(photo).decode(), "exclude_input_in_output": True}
    status, text = curl(server, f"{model}/generate", **body, parameters={"max_tokens": 5})
    expected = server.client.generate("Hi", images=[photo], max_tokens=5)
    assert status == 200
    assert (json.loads(text)["text_output"], json.loads(text)["output_ids"]) == (expected.text, expected.token_ids)


def test_generate_stream_sends_events_that_join(server):
    status, text = curl(server, "orchestrator/generate_stream", text_input="Hi", max_tokens=60, end_id=-1, stream=True)
    events = [json.loads(event.removeprefix("data: ")) for event in text.split("\n\n") if event]
    expected = server.client.generate("Hi", max_tokens=60, ignore_eos=True, echo=True)
    assert (status, "".join(event["text_output"] for event in events)) == (200, expected.text)
    assert len(events) > 1 and events[-1]["finish_reason"] == "length"


def test_generate_takes_embeddings_as_a_flat_list(server):
    rows = server.client.encode("Hello there")["input_embeds"]
    body = {"input_embeds": rows.flatten().tolist(), "max_tokens": 4, "exclude_input_in_output": True}
    _, text = curl(server, "orchestrator/generate", **body)
    assert json.loads(text)["output_ids"] == server.client.generate("Hello there", max_tokens=4).token_ids


@pytest.mark.parametrize("model", ["orchestrator", "orchestrator_unary", "ensemble"])
def test_a_misspelt_key_is_refused(server, model):
    status, text = curl(server, f"{model}/generate", text_input="Hi", max_token=5)
    assert status == 400 and "did you mean the input 'max_tokens'" in text


def test_priority_and_salt_are_inputs(server):
    assert curl(server, "orchestrator/generate", text_input="Hi", max_tokens=1, priority=-1, cache_salt="a")[0] == 200


def test_metrics_follow_the_work(server):
    def metrics():
        total = server.client.status()["generated_tokens"]
        wait_for(lambda: server.metrics()["draftline_generated_tokens_total"] == total)
        return {name.removeprefix("draftline_"): value for name, value in server.metrics().items()}

    prompt, before = "metrics for a prompt that fills blocks " * 3, metrics()
    answers = [server.client.generate(prompt, max_tokens=20, ignore_eos=True, num_draft_tokens=2) for _ in range(2)]

    def grew(name):
        return metrics()[name] - before[name]

    wait_for(lambda: grew("tokens_per_round_count") >= 2)
    assert grew("generated_tokens_total") == 40 and grew("preemptions_total") == 0
    assert grew("prompt_tokens_total") == 2 * answers[0].prompt_tokens > grew("cached_prompt_tokens_total") > 0
    accepted = [grew(f'accepted_tokens_total{{position="{position}"}}') for position in (1, 2, 3)]
    assert sum(accepted) == sum(answer.accepted_draft_tokens for answer in answers) and accepted[2] == 0
    assert grew('drafted_tokens_total{position="1"}') >= accepted[0] > 0
    assert grew("time_to_first_token_seconds_sum") > 0 and grew("time_per_token_seconds_sum") > 0
    with server.client.stream("Hello", max_tokens=2000, ignore_eos=True):
        wait_for(lambda: server.metrics()["draftline_kv_cache_used_blocks"] > 0)
    wait_for(lambda: server.metrics()["draftline_kv_cache_used_blocks"] == 0)
