"""Each way of giving rows, on published weights, against transformers given the same final rows."""

import pytest
import torch
import transformers

from draftline.local import LocalEngine
from draftline.models.checkpoint import locate
from tests.support.hub import SMOLLM2, skip_unless_served
from tests.support.tiny_models import oracle_ids

pytestmark = [pytest.mark.real_weights, pytest.mark.slow]

TOKENS = 8


@pytest.mark.parametrize(
    ("name", "loader"),
    [
        (SMOLLM2, "AutoModelForCausalLM"),
        ("HuggingFaceTB/SmolVLM-256M-Instruct", "AutoModelForImageTextToText"),
    ],
)
def test_rows_tables_blends_penalties_and_edits(name, loader):
    skip_unless_served(name)
    model = getattr(transformers, loader).from_pretrained(locate(name), dtype=torch.float32).requires_grad_(False)
    tokenizer, table = transformers.AutoTokenizer.from_pretrained(locate(name)), model.get_input_embeddings().weight
    ids = torch.tensor(tokenizer.encode("The ferry leaves at nine. The ferry leaves at"))
    rows, (word,) = table[ids], tokenizer.encode(" train")
    swapped, blended = torch.cat([rows[:1], table[word, None], rows[2:]]), 0.7 * rows + 0.3 * rows.flip(0)
    weights = {"text_weights": torch.full([len(ids)], 0.7), "feature_weights": torch.full([len(ids)], 0.3)}
    with_table_id = ids.index_fill(0, torch.tensor(1), len(table))
    penalty = {"repetition_penalty": 1.8}
    cases = [
        ({"input_embeds": swapped}, {"embeds": swapped}),
        ({"input_ids": with_table_id, "prompt_embedding_table": table[word, None].half()}, {"embeds": swapped}),
        ({"input_ids": ids, "image_features": rows.flip(0), **weights}, {"embeds": blended}),
        ({"input_embeds": rows, **penalty}, {"embeds": rows, **penalty}),
        ({"input_embeds": rows, "input_ids": ids, **penalty}, {"ids": ids.tolist(), **penalty}),
    ]
    expected = [oracle_ids(model, count=TOKENS, **oracle) for _, oracle in cases]
    assert expected[3] != expected[4]

    edit = {"embedding_override_ids": [int(ids[1])], "embedding_override_rows": table[word, None].clone()}
    output = model.get_output_embeddings()
    output.weight = torch.nn.Parameter(output.weight.clone(), requires_grad=False)  # An edit leaves a tied head alone.
    table[ids[1]] = table[word]
    cases.append(({"input_ids": ids, **edit}, {}))
    expected.append(oracle_ids(model, ids.tolist(), TOKENS))

    with LocalEngine(name, draft="ngram", target_device="cpu") as engine:
        for (options, _), answer in zip(cases, expected, strict=True):
            for drafts in (0, 3):
                found = engine.generate(**options, max_tokens=TOKENS, ignore_eos=True, num_draft_tokens=drafts)
                assert found.token_ids == answer, list(options)
