import numpy as np
import pytest
import torch

from draftline.engine.request import Sampling
from draftline.prompts.prompt import Prompt
from tests.engine.conftest import TREE
from tests.support.engine import random_edits, random_ids, request, run, run_together, start_engine
from tests.support.tiny_models import oracle_ids

HOOK = """
import torch

def drift(ids, positions, rows):
    return rows + 0.02 * torch.sin(positions + 3.0 * ids)[:, None]
"""


def rows_of(tiny, ids):
    return tiny.model.get_input_embeddings()(torch.tensor(ids))


def decode_with(tiny, prompt, embed, count=16):
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(tiny.model(inputs_embeds=embed(ids)[None]).logits[0, -1].argmax()))
    return ids[len(prompt) :]


def test_table_rows_give_the_answer_and_the_drafts_of_their_ids(engine, tiny):
    ids, options = random_ids(37, seed=9), {"num_draft_tokens": 3, "sampling": Sampling(3.0)}
    by_ids = run(engine, ids, 40, **options)
    by_rows = run(engine, Prompt(np.full(37, -1, dtype=np.int32), rows_of(tiny, ids)), 40, **options)
    assert by_rows.ids == by_ids.ids
    if engine.parts.choice.kind == "eagle":
        assert by_rows.usage.accepted_draft_tokens == by_ids.usage.accepted_draft_tokens > 0


def test_each_request_sees_its_own_edits_in_prompt_and_answer(engine, tiny):
    prompt, edits = random_ids(40), [random_edits(0), None, random_edits(1), random_edits(0)]
    answers = run_together(engine, [request(prompt, edits=each, num_draft_tokens=3) for each in edits])
    for each, answer in zip(edits, answers, strict=True):
        table = tiny.model.get_input_embeddings().weight.clone()
        if each:
            table[each.ids] = table[each.ids] * each.keep[:, None] + each.rows
        assert answer.ids == decode_with(tiny, prompt, table.__getitem__)
    assert answers[0].ids != answers[1].ids != answers[2].ids


def test_a_twin_drafts_with_the_requests_edits(engines):
    assert run(engines("twin"), random_ids(9), 21, edits=random_edits(2), num_draft_tokens=4).usage.rounds == 4


def test_requests_wait_for_room_for_their_edits(tiny):
    asked = [request(random_ids(9), edits=random_edits(seed)) for seed in range(4)]
    with start_engine(tiny.folder, embeddings__max_edit_rows=450) as engine:
        together = [answer.ids for answer in run_together(engine, asked)]
        assert together == [run_together(engine, [each])[0].ids for each in asked]


@pytest.mark.parametrize("drafter", ["twin", "tree"])
def test_the_hook_moves_every_row(tiny, tmp_path, device, drafter):
    (tmp_path / "hook.py").write_text(HOOK)
    settings = {"embeddings__hook": f"{tmp_path}/hook.py:drift", "target_device": device, "dtype": "float32"}
    draft, tree = (tiny.folder, None) if drafter == "twin" else (tiny.root / "eagle", TREE)

    def embed(ids):
        return rows_of(tiny, ids) + 0.02 * torch.sin(torch.arange(len(ids)) + 3.0 * torch.tensor(ids))[:, None]

    with start_engine(tiny.folder, draft, speculation__tree=tree, engine__max_batch_size=1, **settings) as engine:
        answer = run(engine, random_ids(9), num_draft_tokens=4)
        plain, drafted = (run(engine, random_ids(9), 60, num_draft_tokens=k, sampling=Sampling(3.0)) for k in (0, 3))
    assert answer.ids == decode_with(tiny, random_ids(9), embed) != oracle_ids(tiny.model, random_ids(9))
    assert drafted.ids == plain.ids
    assert drafted.usage.accepted_draft_tokens > 5


def test_resending_a_growing_embedding_sequence_pays_for_the_tail(engine, tiny):
    rows = torch.randn(100, 64) / 4
    for length, reused in ((81, 0), (82, 5), (100, 5), (100, 6)):
        answer = run(engine, Prompt(np.full(length, -1, dtype=np.int32), rows[:length]), 4)
        assert (answer.ids, answer.usage.reused_blocks) == (
            oracle_ids(tiny.model, embeds=rows[:length], count=4),
            reused,
        )


def test_an_answer_is_cached_for_the_next_turn(engine, tiny):
    prompt = random_ids(10, seed=77)
    longer = prompt + run(engine, prompt, 60, sampling=Sampling(4.0)).ids + [5]
    answer = run(engine, longer)
    assert (answer.ids, answer.usage.reused_blocks) == (oracle_ids(tiny.model, longer), 4)


def test_the_cache_knows_where_rows_stand(engines, tiny):
    ids, patch = random_ids(64, seed=31), torch.randn(16, 64)
    for start, reused in ((0, 0), (16, 0), (32, 1), (16, 3)):
        rows = rows_of(tiny, ids)
        rows[start : start + 16] = patch
        answer = run(engines("twin"), Prompt(np.array(ids, dtype=np.int32), rows))
        assert (answer.ids, answer.usage.reused_blocks) == (oracle_ids(tiny.model, embeds=rows), reused)


def test_the_cache_knows_positions_and_edits(engines, tiny):
    ids, places = np.array(random_ids(40, seed=32), dtype=np.int32), np.tile(np.arange(40, dtype=np.int32), (3, 1))
    prompts = [Prompt(ids, rows_of(tiny, ids.tolist()), positions) for positions in (places, places // 2, places)]
    assert [run(engines("none"), prompt).usage.reused_blocks for prompt in prompts] == [0, 0, 2]
    reused = [run(engines("none"), ids, edits=random_edits(seed)).usage.reused_blocks for seed in (5, 6, 5)]
    assert reused == [0, 0, 2]
