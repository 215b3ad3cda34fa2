"""The flags of `draftline train-head`. Imports no torch."""

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path


def _number(kind: type, expected: str, holds: Callable[[float], bool]) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not (math.isfinite(value) and holds(value)):
            raise ArgumentTypeError(f"must be {expected}, got {text!r}")
        return value

    return parse


_COUNT = _number(int, "a whole number above 0", lambda value: value > 0)
_INDEX = _number(int, "a whole number, 0 or more", lambda value: value >= 0)
_DRAFTS = _number(int, "a whole number from 1 to 31", lambda value: 1 <= value <= 31)
_BLOCK_SIZE = _number(int, "a whole number from 2 to 31", lambda value: 2 <= value <= 31)
_POSITIVE = _number(float, "a number above 0", lambda value: value > 0)
_SHARE = _number(float, "a number from 0 to 1", lambda value: 0 <= value <= 1)


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", metavar="ID_OR_DIR", help="the target; required unless --config names one")
    add("--config", type=Path, metavar="FILE", help="the server's settings, for their model, [vision] and [limits]")
    add("--prompts", required=True, type=Path, metavar="FILE", help="prompts, chats, or a server's record_dir")
    add("--images", nargs="+", default=[], type=Path, metavar="PATH", help="folders or files; repeats count again")
    add("--output", required=True, type=Path, metavar="DIR", help="where the head goes")
    add("--data", type=Path, metavar="DIR", help="where the answers are kept and found again (default: OUTPUT/data)")
    add("--device", default="auto", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add("--seed", type=_INDEX, default=0, help="(default: %(default)s)")

    add = parser.add_argument_group("generating answers").add_argument
    add("--answers", type=_COUNT, help="stop after this many (default: two a prompt, unless a time is given)")
    add("--generate-seconds", type=_POSITIVE, help="start no answer after this time, start-up included")
    add("--max-answer-tokens", type=_COUNT, default=384, help="(default: %(default)s)")
    add("--batch-size", type=_COUNT, help="answers at once in each worker (default: 768 on a GPU, 32 on a CPU)")
    add("--workers", type=_COUNT, default=1, help="engines that share the device, each in a process (default: 1)")
    add("--scenes", type=_COUNT, help="crops and groups of images to ask about (default: 4 an image, at most 4096)")
    add("--image-share", type=_SHARE, default=0.45, help="of the prompts (default: %(default)s)")
    add("--image-size", type=_COUNT, help="longest edge for most scenes (default: the model's own)")
    add("--full-size-share", type=_SHARE, default=0.2, help="of scenes that ignore --image-size (default: %(default)s)")

    add = parser.add_argument_group("the head").add_argument
    add("--init", metavar="HEAD", help='start from this head, or from "bundled", and keep its shape')
    add("--design", choices=("mtp", "block"), help="a pass for each draft, or one for all (default: mtp, or as --init)")
    add("--modules", type=_DRAFTS, help="mtp: 1 is reused for every draft; K draft one token each (default: 1)")
    add("--block-size", type=_BLOCK_SIZE, help="block: the most drafts in a round (default: 8)")
    add("--layers", type=_COUNT, help="block: how many (default: 2)")
    add("--intermediate-size", type=_COUNT, help="width of the MLP (default: the target's, or its active experts')")
    add("--feature-layers", nargs="+", type=_INDEX, metavar="N", help="read beside the final state (default: two)")
    add("--draft-vocab", type=_COUNT, help="how many tokens it can draft (default: 16384, or as --init)")

    add = parser.add_argument_group("training").add_argument
    add("--epochs", type=_POSITIVE, help="passes over the answers (default: 6, unless a time is given)")
    add("--train-seconds", type=_POSITIVE, help="fit the schedule into this time, loading included")
    add("--batch-tokens", type=_COUNT, help="answer tokens in a step (default: 8192 on a GPU, 1024 on a CPU)")
    add("--learning-rate", type=_POSITIVE, help="(default: 0.0015, or 0.0003 with --init)")
    add("--label-temperature", type=_POSITIVE, default=0.7, help="below 1 favours greedy use (default: %(default)s)")
    add("--unroll", type=_DRAFTS, help="mtp: draft steps that one module is trained on (default: 4)")
    add("--drafts", type=_DRAFTS, default=5, help="draft length of the score (default: %(default)s)")
    add("--cache-gib", type=_POSITIVE, help="for the target's features (default: a GPU's free memory, 2 on a CPU)")
    add("--report-seconds", type=_POSITIVE, default=30, help="between scores and checkpoints (default: %(default)s)")


def run(args: Namespace) -> None:
    from draftline.training.pipeline import train_head

    train_head(args)
