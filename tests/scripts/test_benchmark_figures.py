import json

import pytest
from PIL import Image

from draftline.bench import measures
from draftline.bench.http_load import LoadError, Recording, Request
from draftline.bench.measures import Reply
from draftline.errors import SetupError
from scripts.benchmarks.comparison import time_in_turn
from scripts.benchmarks.report import plot
from scripts.benchmarks.served.groups import plan_waves
from scripts.benchmarks.served.long_prompts import round_costs, while_all_decode, while_it_is_read
from scripts.benchmarks.served.workload import Material, Workload

USAGE = b'data: {"choices": [], "usage": {"completion_tokens": 7}}\n\n'
DONE = b"data: [DONE]\n\n"


def chunk(text):
    return f"data: {json.dumps({'choices': [{'delta': {'content': text}}], 'usage': None})}\n\n".encode()


def reply_of(*reads):
    return Recording(Request("/", b""), 0, list(enumerate(reads, start=1))).reply()


def test_a_chunk_arrives_with_its_last_byte_and_chunks_in_one_read_count_once():
    reply = reply_of(chunk("a")[:9], chunk("a")[9:], chunk("b") + chunk("c"), USAGE + DONE)

    assert reply == Reply(sent=0, arrivals=[2, 3], text="abc", tokens=7)


@pytest.mark.parametrize("rest", [b"", USAGE, DONE, b'data: {"error": {"message": "it broke"}}\n\n'])
def test_a_stream_that_is_not_whole_is_an_error(rest):
    with pytest.raises(LoadError):
        reply_of(chunk("a"), rest)


def test_figures_follow_their_definitions():
    replies = [Reply(0, [1, 2, 4], "", 10), Reply(2, [5, 6], "", 4), Reply(6, [8], "", 2)]

    assert measures.throughput(replies) == {"tok/s": 16 / 8}
    assert measures.decoding(replies) == {"decoding, tok/s": (9 + 3) / (3 + 1)}
    assert measures.first_token(replies) == {"first token, ms": 2000}
    assert measures.worst_first_token(replies) == {"worst first token, ms": 3000}
    assert list(measures.gaps(replies).values()) == pytest.approx([1000, 1900, 2000])


def test_per_token_times_and_tokens_per_round_follow_their_definitions():
    counted, estimated = Reply(0, [1, 2, 4], "", 7, 4, rounds=2), Reply(2, [5, 6], "", 5, 3)

    assert measures.per_token_ms([counted, estimated, Reply(6, [8], "", 2)]) == [500, 250]
    assert measures.tokens_per_round([counted, estimated]) == pytest.approx((6 + 4) / (2 + 1))
    assert measures.percentiles(range(101)) == {"p50": 50, "p90": 90, "p99": 99}


def test_a_seed_repeats_its_requests_and_another_shares_none(tmp_path):
    Image.new("L", (40, 30)).save(photo := tmp_path / "black.png")

    def bodies(seed):
        workload = Workload(Material(400, 8, ["Why?"], [photo]), seed)
        return [request.body for request in workload.chats(4) + workload.photos(4) + workload.random_ids(4, 16, 1)]

    assert bodies("one") == bodies("one")
    assert len({*bodies("one"), *bodies("two")}) == 24


def test_a_round_is_a_token_that_was_no_draft():
    plain, drafting = Reply(0, [1, 1.1], "", tokens=11), Reply(2, [3, 3.06], "", tokens=21, accepted_drafts=15)
    assert list(round_costs([plain, drafting]).values()) == pytest.approx([1000, 10, 12, 1.2])


def test_only_what_overlaps_a_long_prompts_reading_counts():
    long, newcomers = Reply(10, [20], "", 1), [Reply(sent, [sent + wait], "", 1) for sent, wait in ((12, 1), (21, 9))]
    streams = [Reply(0, [1, 9, 11, 14, 17, 21, 40], "", 7)] * 8
    assert list(while_it_is_read([long, *newcomers, *streams]).values()) == [10_000, 1000, 3000, 4000]


def test_only_the_time_in_which_all_streams_decode_counts():
    early, late = Reply(0, [1, 3, 5, 6, 7], "", 5), Reply(0, [5, 7, 9, 11], "", 8)

    assert while_all_decode([early, late]) == {"while all decode, tok/s": (2 + 2) / 2}
    assert while_all_decode([early, Reply(0, [8, 9], "", 2)]) == {}


def test_groups_share_a_wave_only_if_they_fit():
    counts = {"large": 2, "half": 2, "small": 3}

    assert plan_waves(counts, 140) == [["large", "half", "small"]]
    assert plan_waves(counts, 78) == [["large"], ["half", "small"]]
    with pytest.raises(SetupError, match="--gpu-gib"):
        plan_waves(counts, 40)


@pytest.mark.parametrize(
    ("figure", "this", "order"),
    [("a, tok/s", 98, "to"), ("a, tok/s", 96, "tootto"), ("a, ms", 96, "to"), ("a, ms", 104, "tootto")],
)
def test_a_comparison_repeats_in_alternating_order_when_this_side_seems_slower(figure, this, order):
    calls = []

    def side(letter, value):
        return lambda: calls.append(letter) or {figure: value}

    runs = time_in_turn({"this": side("t", this), "other": side("o", 100)}, most_repeats=3)

    assert "".join(calls) == order
    assert runs[figure]["this"] == [this] * (len(order) // 2)


def test_models_without_a_speed_at_batch_1_are_left_out_of_the_plot(tmp_path):
    models = {"large": {"colocated": {"round with 5 drafts, ms": 7.0}}}
    plot({"models": models}, file := tmp_path / "speed.png")
    assert not file.exists()
    plot({"models": models | {"small": {"colocated": {"batch 1, tok/s": 900.0}}}}, file)
    assert file.exists()
