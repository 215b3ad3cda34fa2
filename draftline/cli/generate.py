"""`draftline generate`."""

import argparse
import io
import json
import sys
import time
from pathlib import Path
from typing import Any

import grpc

from draftline.errors import InvalidRequest
from draftline.textfiles import read_text
from draftline_client import Answer, Client

_NUMBERS: dict[str, tuple[type, str]] = {
    "min_tokens": (int, "new tokens before the answer may end"),
    "temperature": (float, "above 0 samples; the default is greedy"),
    "top_k": (int, "sample among this many tokens"),
    "top_p": (float, "sample among the tokens that make up this probability"),
    "seed": (int, "the default is a new one each time"),
    "repetition_penalty": (float, "1 is none"),
    "presence_penalty": (float, "0 is none"),
    "frequency_penalty": (float, "0 is none"),
    "num_draft_tokens": (int, "0 turns speculation off; the default is the server's choice"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", metavar="PROMPT", help="a user's turn; - reads standard input")
    parser.add_argument("--image", action="append", metavar="FILE", help="may be repeated")
    parser.add_argument("--url", default="127.0.0.1:8001", help="the server's gRPC address (default: %(default)s)")
    parser.add_argument("--tls-ca", type=Path, metavar="FILE", help="use TLS, trusting this PEM certificate")
    parser.add_argument("--wait", type=float, metavar="SECONDS", help="wait for a server that is starting")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--system", metavar="TEXT", help="a system message")
    form.add_argument("--raw", action="store_true", help="continue PROMPT without the chat template")
    parser.add_argument(
        "--max-tokens", type=int, default=512, metavar="N", help="new tokens at most (default: %(default)s)"
    )
    for name, (kind, meaning) in _NUMBERS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar="N", help=meaning)
    parser.add_argument("--stop", action="append", metavar="TEXT", help="a stop word; may be repeated")
    parser.add_argument("--quiet", action="store_true", help="print no speed line")


def run(args: argparse.Namespace) -> None:
    text = _standard_input() if args.prompt == "-" else args.prompt
    options: dict[str, Any] = {name: getattr(args, name) for name in (*_NUMBERS, "max_tokens")}
    if not args.raw:
        system = [{"role": "system", "content": args.system}] if args.system else []
        options["messages"] = [*system, {"role": "user", "content": text}]
    credentials = grpc.ssl_channel_credentials(read_text(args.tls_ca).encode()) if args.tls_ca else None
    with Client(args.url, credentials=credentials) as client:
        if args.wait:
            client.wait_until_ready(args.wait)
        times = [time.perf_counter()]
        prompt = text if args.raw else None
        with client.stream(prompt, images=args.image, stop_words=args.stop, **options) as stream:
            for chunk in stream:
                is_start_of_reply = len(times) == 1 and not args.raw
                times.append(time.perf_counter())
                print(chunk.text.lstrip(" ") if is_start_of_reply else chunk.text, end="", flush=True)
            print(flush=True)
            if not args.quiet:
                print(_summary(stream.answer(), times[0], times[1], times[-1]), file=sys.stderr)


def _standard_input() -> str:
    data = sys.stdin.buffer.read()
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeError as error:
        raise InvalidRequest(f"standard input is neither UTF-8 nor UTF-16 ({error})") from error


def _summary(answer: Answer, sent: float, first: float, last: float) -> str:
    count = len(answer.token_ids)
    speed = (count - 1) / (last - first) if last > first else count / (last - sent)
    return (
        f"[{count} tokens, first after {(first - sent) * 1000:.0f} ms, {speed:.1f} tok/s, "
        f"{answer.tokens_per_round:.2f} tokens per round, finish reason: {answer.finish_reason}]"
    )
