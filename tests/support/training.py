"""For the tests that train on chats."""

from draftline.training.data.shards import Shards

BRIEF = {"batch_size": 4, "max_answer_tokens": 5, "epochs": 0.01, "unroll": 1, "drafts": 1}


def chat(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


def answers_by_prompt(data):
    shards = Shards(data)
    answers = (answer for name in shards.names() for answer in shards.read(name, shards.table(name)))
    return {tuple(each.ids[: each.prompt_length]): each.ids[each.prompt_length :].tolist() for each in answers}
