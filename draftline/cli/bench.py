"""`draftline bench`."""

import argparse
import json
import logging
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

import grpc

from draftline.bench import report
from draftline.bench.datasets import load_conversations
from draftline.bench.passes import Workload
from draftline.bench.ports import GrpcPort, OpenAiPort, Port
from draftline.bench.sweep import Result, rehearse, time_level, try_lengths
from draftline.cli.flags import draft_length, positive
from draftline.errors import SetupError
from draftline.textfiles import read_text

log = logging.getLogger(__name__)

_REQUESTS_PER_CLIENT, _FEWEST_REQUESTS = 4, 16
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "dataset", type=Path, nargs="+", metavar="FILE", help="prompts, chats, a server's record_dir, or images' folder"
    )
    add("--questions", type=Path, metavar="FILE", help="to ask in turn about a folder's images (default: built in)")
    add("--url", default="127.0.0.1:8001", help="gRPC as host:port, or the OpenAI port's URL (default: %(default)s)")
    add("--tls-ca", type=Path, metavar="FILE", help="use TLS for gRPC, trusting this PEM certificate")
    add("--concurrency", type=positive, nargs="+", default=[1, 8, 32], metavar="N", help="levels (default: 1 8 32)")
    add("--requests", type=positive, metavar="N", help="at each level (default: 4 a client, and at least 16)")
    add("--num-draft-tokens", type=draft_length, nargs="+", default=[None], metavar="N", help="default: auto")
    add("--max-tokens", type=positive, metavar="N", help="default: the row's own, else 128")
    add("--temperature", type=float, default=0.0, metavar="N", help="above 0 samples; the default is greedy")
    add("--top-p", type=float, metavar="N", help="sample among the tokens that make up this probability")
    add("--timeout", type=positive, default=600, metavar="SECONDS", help="for one request (default: %(default)s)")
    add("--report", type=Path, metavar="FILE", help="also write the figures as JSON")
    add("--plot", type=Path, metavar="FILE", help="also draw them, as .png, .svg or .pdf")


def run(args: argparse.Namespace) -> None:
    _check_flags(args)
    counts = {
        clients: args.requests or max(_REQUESTS_PER_CLIENT * clients, _FEWEST_REQUESTS)
        for clients in sorted(args.concurrency)
    }
    port, conversations = _port(args), load_conversations(args.dataset, max(counts.values()), None, args.questions)
    try_lengths(port, args.num_draft_tokens)
    workload = Workload(conversations, args.max_tokens, max(counts))
    requests = rehearse(port, workload, {"temperature": args.temperature, "top_p": args.top_p})
    print(f"{args.url}: {len(requests)} different requests from {len(conversations)} rows", report.HEADER, sep="\n")
    results: list[Result] = []
    for clients, count in counts.items():
        for result in time_level(port, requests, clients, count, args.num_draft_tokens):
            results.append(result)
            print(report.table_row(result), flush=True)
    if all(result.tokens_per_round == 1 for result in results):
        log.warning("no draft was accepted: the server has no drafter, or chose none (--num-draft-tokens N forces it)")
    if changed := sum(result.changed_answers for result in results):
        log.warning(
            "%d answers differ from plain decoding's, as they may with relaxed acceptance or in 16 bits on a CPU",
            changed,
        )
    try:
        if args.report:
            args.report.write_text(json.dumps({"version": 1, "results": list(map(asdict, results))}, indent=2))
        if args.plot:
            report.plot(results, args.plot)
    except OSError as error:
        raise SetupError(f"cannot write {error.filename}: {error.strerror}") from error


def _check_flags(args: argparse.Namespace) -> None:
    """Before the minutes of a run are spent."""
    if args.requests and args.requests < max(args.concurrency):
        raise SetupError(f"--requests {args.requests} cannot keep {max(args.concurrency)} clients busy")
    for path in filter(None, (args.report, args.plot)):
        if not path.parent.is_dir():
            raise SetupError(f"cannot write {path}: its folder does not exist")
    if args.plot and args.plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise SetupError(f"--plot must end in {', '.join(_PLOT_SUFFIXES)}; got {args.plot}")
    if args.plot and not find_spec("matplotlib"):
        raise SetupError("--plot needs matplotlib: pip install matplotlib")


def _port(args: argparse.Namespace) -> Port:
    if not args.url.lower().startswith(("http://", "https://")):
        credentials = grpc.ssl_channel_credentials(read_text(args.tls_ca).encode()) if args.tls_ca else None
        return GrpcPort(args.url, args.timeout, credentials)
    if args.tls_ca:
        raise SetupError("--tls-ca is for the gRPC port; for an https URL, set SSL_CERT_FILE")
    return OpenAiPort(args.url, args.timeout)
