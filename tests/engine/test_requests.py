"""Bad requests, cancellation and overload."""

import queue
import threading

import numpy as np
import pytest
import torch

from draftline.engine.request import ClientDrafts, Guide, Penalties, Returns, Sampling
from draftline.errors import InvalidRequest, Overloaded, SetupError
from draftline.prompts.prompt import Prompt
from tests.support.engine import random_ids, request, run, run_together, start_engine
from tests.support.quantised import quantise_folder
from tests.support.tiny_models import oracle_ids, save_tiny_model
from tests.support.tiny_tokenizers import sentencepiece_tokenizer

NO_IDS = np.full(3, -1, dtype=np.int32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": []}, "prompt is empty"),
        ({"prompt": [1, 398]}, r"input_ids must be token ids from 0 to 397, got \[398\]"),
        ({"prompt": [1, -1]}, r"input_ids .* got \[-1\]"),
        ({"prompt": [1] * 512}, "takes 512 tokens, but the context holds 512"),
        ({"prompt": Prompt(NO_IDS, torch.zeros(3, 63))}, r"input_embeds must be of shape \[3, 64\], got \[3, 63\]"),
        ({"prompt": Prompt(NO_IDS, torch.full((3, 64), torch.nan))}, "input_embeds must be finite"),
        ({"prompt": Prompt(NO_IDS, torch.zeros(3, 64), np.full((3, 3), 600))}, "takes 601 tokens"),
        ({"prompt": Prompt(NO_IDS, torch.zeros(3, 64), None, torch.zeros(1, 3, 64))}, "layer_embeds .* at most 0"),
        ({"max_tokens": 0}, "max_tokens must be 1 or more, got 0"),
        ({"num_draft_tokens": 1000}, "num_draft_tokens must be from 0 to 8, got 1000"),
        ({"num_draft_tokens": -1}, "num_draft_tokens must be from 0 to 8, got -1"),
        ({"sampling": Sampling(float("nan"))}, "temperature"),
        ({"sampling": Sampling(1.0, top_p=1.5)}, "top_p"),
        ({"sampling": Sampling(1.0, min_p=1.5)}, "min_p must be from 0 to 1"),
        ({"stop_token_ids": (9999,)}, "stop_token_ids must be token ids"),
        ({"returns": Returns(prompt_log_probs=1000)}, "prompt_logprobs must be from 0 to"),
        ({"penalties": Penalties(repetition=0)}, "repetition_penalty"),
        ({"end_ids": (9999,)}, "end_id"),
        ({"bad_ids": ((),)}, "bad words"),
        ({"logit_bias": {3: float("nan")}}, "embedding_bias"),
        ({"logit_bias": dict.fromkeys(range(1, 398), -np.inf), "bad_ids": ((0,),)}, "ban all 398 tokens"),
        ({"client_drafts": ClientDrafts((1,) * 9)}, "draft_input_ids must be from 0 to 8"),
        ({"client_drafts": ClientDrafts((1, 2), np.zeros((1, 398), dtype=np.float32))}, "draft_logits"),
        ({"guide": Guide("regex", "(")}, "guided_decoding_guide is not a valid regex"),
        ({"guide": Guide("json_schema", "{")}, "guided_decoding_guide is not a valid json_schema"),
        ({"beam_width": 2, "sampling": Sampling(1.0)}, "cannot be combined"),
        ({"beam_width": 2, "num_sequences": 3}, "num_return_sequences must be from 1 to 2"),
    ],
)
def test_a_bad_request_is_refused_by_name(engines, options, message):
    with pytest.raises(InvalidRequest, match=message):
        run(engines("ngram"), **{"prompt": [1, 2, 3]} | options)
    assert engines("ngram").failure is None


def test_logits_past_the_limit_are_refused(tiny):
    with start_engine(tiny.folder, limits__max_logits_bytes=10_000) as engine:
        assert len(run(engine, [1], 6, returns=Returns(generation_logits=True)).logits) == 6
        with pytest.raises(InvalidRequest, match="max_logits_bytes is 10000"):
            run(engine, [1], 7, returns=Returns(generation_logits=True))


def test_overflowing_rows_spoil_no_other_answer(engine, tiny):
    wild = request(Prompt(np.full(40, -1, dtype=np.int32), torch.full((40, 64), 3e38)), sampling=Sampling(1.0, 5, 0.9))
    _, answer = run_together(engine, [wild, request(random_ids(30))])
    assert answer.ids == run(engine, random_ids(30)).ids == oracle_ids(tiny.model, random_ids(30))


def test_a_full_pool_makes_requests_wait_and_changes_no_answer(tiny):
    prompts = [random_ids(20 + 9 * seed, seed) for seed in range(10)]
    with start_engine(tiny.folder, "ngram", engine__kv_cache_gib=1e-4) as engine:
        answers = run_together(engine, [request(prompt) for prompt in prompts])
        stats = engine.stats()
        with pytest.raises(InvalidRequest, match="takes 300 tokens, but the context holds 181"):
            run(engine, random_ids(300))
    assert [answer.ids for answer in answers] == [oracle_ids(tiny.model, prompt) for prompt in prompts]
    assert (stats.total_blocks, stats.used_blocks) == (13, 0)


def test_a_full_queue_refuses_and_a_cancel_frees_the_cache(tiny):
    started, resume, updates = threading.Event(), threading.Event(), queue.SimpleQueue()

    def hold_the_loop(update):
        updates.put(update)
        started.set()
        resume.wait()

    with start_engine(tiny.folder, engine__max_batch_size=1, limits__max_queue_depth=1) as engine:
        running = engine.submit(request([1, 2], 400), hold_the_loop)
        started.wait()
        waiting = engine.submit(request([3], 400, beam_width=2), updates.put)
        with pytest.raises(Overloaded, match="queue is full"):
            engine.submit(request([4]), updates.put)
        running.cancel()
        waiting.cancel()
        resume.set()
    stats = engine.stats()
    assert (updates.qsize(), stats.generated_tokens, stats.used_blocks, stats.waiting) == (1, 1, 0, 0)


def test_a_failing_listener_ends_its_own_request_only(engines, tiny):
    engines("twin").submit(request([1, 2], 400), lambda _: 1 / 0)
    assert run(engines("twin"), [3, 4]).ids == oracle_ids(tiny.model, [3, 4])
    assert engines("twin").stats().running == 0


def test_when_the_loop_dies_every_request_is_told(tiny, tmp_path):
    (tmp_path / "hook.py").write_text("def hook(ids, positions, rows):\n    return rows[positions < 5]\n")
    with start_engine(tiny.folder, embeddings__hook=f"{tmp_path}/hook.py:hook") as engine:
        with pytest.raises(SetupError, match="hook returned shape"):
            run(engine, [1, 2])
        with pytest.raises(Overloaded, match="engine has stopped"):
            run(engine, [1, 2])


def test_the_draft_model_can_be_served_by_itself(engines, tiny):
    from transformers import AutoModelForCausalLM

    draft, alone = AutoModelForCausalLM.from_pretrained(tiny.root / "blurred"), engines("blurred").draft_engine()
    expected = oracle_ids(draft, random_ids(9), 40, suppress_tokens=list(range(398, 576)))
    assert run(alone, random_ids(9), 40).ids == expected != oracle_ids(tiny.model, random_ids(9), 40)
    assert alone.parts.target.decoder is engines("blurred").parts.drafter._decoder
    with pytest.raises(InvalidRequest, match="no draft model"):
        engines("ngram").draft_engine()


def test_the_draft_model_by_itself_keeps_its_own_context_and_format(tiny, tmp_path):
    save_tiny_model(tmp_path / "draft", max_position_embeddings=64)
    quantise_folder(tmp_path / "draft", "awq")
    with start_engine(tiny.folder, tmp_path / "draft", quantize="fp8", engine__max_context=100) as engine:
        alone = engine.draft_engine()
        assert (engine.max_context, alone.max_context) == (100, 64)
        assert len(run(alone, random_ids(9)).ids) == 16


def test_a_draft_model_with_another_tokenizer_is_refused(tiny, tmp_path):
    save_tiny_model(tmp_path, tokenizer=sentencepiece_tokenizer())
    with pytest.raises(SetupError, match="another tokenizer"):
        start_engine(tiny.folder, tmp_path)
