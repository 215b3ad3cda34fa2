"""Checks that speculation changes no answer of a running server, and measures what it gains.

Exits with 1 on any difference in token ids or any failed request. Takes TensorRT-LLM's flags too.
"""

import argparse
import io
import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1]))  # An installed Draftline has no `scripts`.

from draftline.bench.datasets import load_conversations
from draftline.bench.passes import Pass, Workload
from draftline.cli.flags import draft_length, positive
from draftline.errors import DraftlineError
from draftline_client import Client, RequestError
from scripts.checking.faults import find_fault
from scripts.checking.modes import Mode, choose_mode

_HEADER = "drafts  failed  tokens  acceptance  tokens/round     tok/s  speed-up"
_ROW = (
    "{drafts:>6}  {failed:>6}  {tokens:>6}  {acceptance:>10.1%}  {tokens_per_round:>12.2f}  "
    "{tokens_per_second:>8.1f}  {speed_up:>7.2f}x"
)


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--url", "--url-target", dest="url_target", default="127.0.0.1:8001", help="the server's gRPC address")
    add("--url-control", help="the server that decodes plainly (default: the same)")
    add("--dataset", type=Path, nargs="+", required=True, help="files of prompts or chats, or folders of images")
    add("--questions", type=Path, metavar="FILE", help="to ask in turn about a folder's images (default: built in)")
    add("--num-draft-tokens", type=draft_length, nargs="+", default=[5], help="lengths; auto is the server's choice")
    add("--limit", type=positive, help="rows to take from each data set, evenly spread")
    add("--max-input-len", type=positive, help="skip prompts of more tokens, estimated as 1.3 a word")
    add("--max-tokens", "--output-len", "-o", type=positive, help="default: 128, or as a row's output suggests")
    add("--concurrency", type=positive, default=1, help="conversations in flight (default: 1)")
    add("--timeout", type=positive, default=600, help="seconds for one request (default: 600)")
    add("--wait", type=positive, metavar="SECONDS", help="wait for a server that is starting")
    add("--report", type=Path, metavar="FILE", help="also write the figures as JSON")
    add("--disable-output-comparison", action="store_true", help="fail only on errors and empty answers")
    add("-v", "--verbose", action="store_true", help="print a line for each answer that matches")
    _add_decoding_flags(parser)
    _add_mode_flags(parser)
    args = parser.parse_args(arguments)
    if args.beam_width != 1:
        parser.error("--beam-width must be 1: beam search runs without drafts")
    if args.url_draft and not args.execute_bls_speculative_decoding and None in args.num_draft_tokens:
        parser.error("--num-draft-tokens must be numbers with --url-draft, since the client does the drafting")
    return args


def _add_decoding_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("decoding", "Greedy, unless --top-k or --top-p is given.").add_argument
    add("--temperature", type=float, default=1.0)
    add("--top-k", type=int, default=0)
    add("--top-p", type=float, default=0.0)
    add("--seed", type=int, default=0)
    for kind in ("repetition", "presence", "frequency"):
        add(f"--{kind}-penalty", type=float)
    add("--end-id", type=int)
    add("--pad-id", type=int)
    add("--stop-words", nargs="+")
    add("--bad-words", nargs="+")
    add("-b", "--beam-width", type=int, default=1)
    add("--return-context-logits", action="store_true")
    add("--return-generation-logits", action="store_true")


def _add_mode_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("BLS mode").add_argument
    add("--execute-bls-speculative-decoding", action="store_true", help="selects this mode")
    add("--bls-speculative-tensorrt-llm-model-name", default="tensorrt_llm_bls", metavar="NAME")
    add("--use-draft-logits", action="store_true")
    add("--return-perf-metrics", action="store_true")
    add = parser.add_argument_group("client-driven mode").add_argument
    add("--url-draft", help="the server that drafts; selects this mode")
    add("--draft-tensorrt-llm-model-name", metavar="NAME", help="default: tensorrt_llm[_draft on the target's server]")
    add("--target-tensorrt-llm-model-name", default="tensorrt_llm", metavar="NAME")
    add("--preprocessor-model-name", default="preprocessing", metavar="NAME")
    add("--postprocessor-model-name", default="postprocessing", metavar="NAME")
    add("--return-draft-model-draft-logits", action="store_true", help="and pass them on for the ratio test")
    add("--return-target-model-accepted-token-logits", action="store_true")


def check(args: argparse.Namespace) -> bool:
    conversations = load_conversations(args.dataset, args.limit, args.max_input_len, args.questions)
    workload = Workload(conversations, args.max_tokens, args.concurrency)
    with Client(args.url_target) as client:
        if args.wait:
            client.wait_until_ready(args.wait)
        status = client.status(args.timeout)
    mode = choose_mode(args)
    print(f"{status['model']}, {mode.name} mode, {len(conversations)} rows, concurrency {args.concurrency}", flush=True)
    # Untimed: it fills the server's caches, which would otherwise favour every later pass.
    reference = workload.run(mode.with_drafts(0), "control")
    lengths = dict.fromkeys([0, *args.num_draft_tokens])
    rows = [_check_length(args, workload, mode, length, reference) for length in lengths]
    for row in rows:
        row["speed_up"] = row["tokens_per_second"] / (rows[0]["tokens_per_second"] or float("inf"))
    print(_HEADER, *(_ROW.format(**row) for row in rows), sep="\n")
    if args.report:
        args.report.write_text(json.dumps({"model": status["model"], "mode": mode.name, "lengths": rows}, indent=2))
    unchecked = [row["drafts"] for row in rows[1:] if not row["drafted"] and not row["failed"]]
    if "auto" in unchecked and status["draft"] != "none":
        unchecked.remove("auto")
        print("Nothing was drafted at length auto: the server found that it would not pay. A number forces drafts.")
    for length in unchecked:
        print(f"Nothing was drafted at length {length}, so speculation went unchecked; has the server a drafter?")
    failed = sum(row["failed"] for row in rows)
    print(f"failed/total: {failed}/{sum(row['requests'] for row in rows)}")
    return not failed and not unchecked


def _check_length(
    args: argparse.Namespace, workload: Workload, mode: Mode, length: int | None, reference: Pass
) -> dict[str, Any]:
    generate, label = mode.with_drafts(length), "auto" if length is None else length
    if length != 0:
        # Requests that draft keep their own prefixes, which the control has not cached for them.
        replace(workload, max_tokens=1).run(generate, "prompts", reference)
        # A GPU captures a graph the first time that it meets a batch size and a draft length.
        replace(workload, conversations=workload.conversations[: args.concurrency]).run(generate, "warm-up", reference)
    result = workload.run(generate, f"{label} drafts", reference)
    compares, requests, failed = not args.disable_output_comparison, 0, 0
    for name, prompt, expected, got in workload.paired_turns(reference, result):
        requests += 1
        if fault := find_fault(expected, got, compares):
            failed += 1
            print(f"{name}, {label} drafts: {fault}\n  prompt:  {prompt[:200]!r}", flush=True)
        elif args.verbose:
            print(f"{name}, {label} drafts: {'Outputs match' if compares else 'Not checking output'}")
    return {"drafts": label, "requests": requests, "failed": failed, **result.figures()}


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        return 0 if check(parse_arguments(arguments)) else 1
    except (DraftlineError, RequestError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Answers hold any character, whatever the locale.
    sys.exit(main())
