"""Tokens per round while a model returns a text with a word changed:
`python -m scripts.benchmarks.edits MODEL FILE OLD NEW`."""

import argparse
from difflib import SequenceMatcher
from pathlib import Path

from draftline.local import LocalEngine
from draftline_client import Generator
from draftline_client.options import Options

_TASK = '{text}\n\nRepeat the whole text above word for word, but replace "{old}" with "{new}". Write nothing else.'


def report_edit(model: Generator, text: str, old: str, new: str, tokens: int) -> None:
    text = model.detokenize(model.tokenize(text)[:tokens])
    task, wanted, answers = _TASK.format(text=text, old=old, new=new), text.replace(old, new), []
    cases: dict[str, Options] = {
        "as the server chooses": {},
        "with the text as prediction": {"prediction": text},
        "8 drafts": {"num_draft_tokens": 8},
    }
    for name, options in cases.items():
        options |= {"messages": [{"role": "user", "content": task}], "max_tokens": tokens + 100}
        answer = model.generate(**options | {"temperature": 0})
        likeness = SequenceMatcher(None, wanted.split(), answer.text.split(), autojunk=False).ratio()
        print(
            f"{name}: {answer.tokens_per_round:.2f} tokens a round over {len(answer.token_ids)} tokens, "
            f"{likeness:.1%} like the wanted text, with {answer.text.count(new)} of its {wanted.count(new)} new words",
            flush=True,
        )
        answers.append(answer.token_ids)
    if any(ids != answers[0] for ids in answers):
        raise SystemExit("the answers differ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("file", type=Path)
    parser.add_argument("old")
    parser.add_argument("new")
    parser.add_argument("--tokens", type=int, default=1000, help="how much of the file to take")
    args = parser.parse_args()
    with LocalEngine(args.model) as engine:
        report_edit(engine, args.file.read_text(), args.old, args.new, args.tokens)


if __name__ == "__main__":
    main()
