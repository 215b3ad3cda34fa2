import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.hub import SMOLLM2, skip_unless_served
from tests.support.server import Server

pytestmark = [pytest.mark.agents, pytest.mark.real_weights]

QUESTIONS = [
    ("The capital of France is", ["Paris", "Rome", "a kind of cheese"], 0),
    ("Water freezes at zero degrees", ["Fahrenheit", "Celsius", "north"], 1),
    ("One, two, three,", ["seven", "purple", "four, five"], 2),
    ("Bees make", ["honey", "wool", "glass"], 0),
    ("The city of Łódź lies in", ["Peru", "Poland", "日本"], 1),
    ("Seventeen times twenty-three is", ["381", "401", "391"], 2),
]


@pytest.fixture
def evaluate():
    import datasets
    import lm_eval
    from lm_eval.tasks import TaskManager

    rows = [dict(zip(("question", "choices", "answer"), row, strict=True)) for row in QUESTIONS]
    task = {
        "task": "general_knowledge",
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(rows)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }

    def run(model):
        """The metrics, and for each choice its log-likelihood and whether it is the greedy answer."""
        manager = TaskManager(include_defaults=False)
        found = lm_eval.simple_evaluate(model, tasks=[dict(task)], task_manager=manager, bootstrap_iters=0)
        pairs = [pair for sample in found["samples"][task["task"]] for pair in sample["filtered_resps"]]
        return found["results"][task["task"]], *zip(*pairs, strict=True)

    return run


@pytest.mark.parametrize("name", [SMOLLM2, "distilbert/distilgpt2"])
def test_lm_eval_scores_as_through_transformers(evaluate, name):
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    skip_unless_served(name)
    oracle = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    metrics, scores, are_greedy = evaluate(HFLM(oracle, tokenizer=AutoTokenizer.from_pretrained(name)))
    assert set(are_greedy) == {False, True}

    with Server(name, openai=True, colocate=True) as server:
        url = f"http://127.0.0.1:{server.openai_port}/v1/completions"
        for options in ({"tokenizer_backend": "huggingface", "batch_size": 4}, {"tokenizer_backend": "remote"}):
            served = evaluate(LocalCompletionsAPI(model=name, base_url=url, **options))

            assert served == (metrics, pytest.approx(scores, abs=1e-3), are_greedy)
