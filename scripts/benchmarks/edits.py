"""Tokens per round while a model returns a text with a word changed:
`python -m scripts.benchmarks.edits MODEL FILE OLD NEW`."""

import argparse
import time
from difflib import SequenceMatcher
from pathlib import Path

from draftline.config import load_settings
from draftline.local import LocalEngine

_TASK = '{text}\n\nRepeat the whole text above word for word, but replace "{old}" with "{new}". Write nothing else.'


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("file", type=Path)
    parser.add_argument("old")
    parser.add_argument("new")
    parser.add_argument("--tokens", type=int, default=1000, help="how much of the file to take")
    args, answers = parser.parse_args(), []
    for name, most, is_predicted in (("on", 31, False), ("on, with a prediction", 31, True), ("off", 0, False)):
        with LocalEngine(load_settings(None, {"model": args.model, "speculation.suffix_draft_tokens": most})) as engine:
            text = engine.detokenize(engine.tokenize(args.file.read_text())[: args.tokens])
            started = time.monotonic()
            answer = engine.generate(
                messages=[{"role": "user", "content": _TASK.format(text=text, old=args.old, new=args.new)}],
                max_tokens=args.tokens + 100,
                temperature=0,
                prediction=text if is_predicted else None,
            )
            seconds = time.monotonic() - started
        wanted = text.replace(args.old, args.new)
        likeness = SequenceMatcher(None, wanted.split(), answer.text.split(), autojunk=False).ratio()
        print(
            f"suffix drafts {name}: {len(answer.token_ids)} tokens in {seconds:.1f} s, {answer.tokens_per_round:.2f} a "
            f"round; {likeness:.1%} like the wanted text, with {answer.text.count(args.new)} of its "
            f"{wanted.count(args.new)} new words",
            flush=True,
        )
        answers.append(answer.token_ids)
    if any(ids != answers[0] for ids in answers):
        raise SystemExit("the answers differ")


if __name__ == "__main__":
    main()
