"""Times Draftline beside other engines. docs/performance.md gives the method.

Over gRPC, beside vLLM's offline class and transformers; writes results.json, results.md and speed.png:
    python -m scripts.benchmark --images PICTURES --vllm-python VLLM_ENV/bin/python --output results

The same cases, beside another environment's Draftline instead; writes comparison.json and comparison.md:
    python -m scripts.benchmark --images PICTURES --other-python OTHER_ENV/bin/python --output results

Through the OpenAI ports, beside vLLM's server; writes served.json and served.md:
    python -m scripts.benchmark --served --prompts QUESTIONS.jsonl --images PICTURES \\
        --vllm-python VLLM_ENV/bin/python --output results

The cases of the 8B shape on another, with random weights:
    python -m scripts.benchmark --served --large-model config.json --cases 8b-1 8b-32 --one-at-a-time \\
        --vllm-python VLLM_ENV/bin/python --output results
"""

import argparse
import random
import re
import shutil
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from draftline.cli.flags import positive
from draftline.errors import DraftlineError
from scripts.benchmarks.comparison import Comparison
from scripts.benchmarks.grpc_suite import GrpcSuite
from scripts.benchmarks.served.cases import CASES
from scripts.benchmarks.served.endpoint import Endpoint
from scripts.benchmarks.served.groups import GROUPS
from scripts.benchmarks.served.suite import ServedSuite


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--output", type=_path, required=True, help="folder for the results and the servers' logs")
    add("--images", type=_path, help="a folder of pictures")
    add("--vllm-python", type=_program, help="the Python of an environment with vLLM; without it vLLM is left out")
    add("--other-python", type=_program, help="the Python of an environment with another Draftline to time in turn")
    add("--no-transformers", action="store_true", help="leave transformers out")
    add("--models", nargs="+", choices=["small", "large"], default=["small", "large"])
    add("--placements", nargs="*", choices=["colocated", "split"], default=["colocated", "split"])
    add("--cases", nargs="+", metavar="NAME", help=f"only these; served: {' '.join(case.name for case in CASES)}")
    add("--repeats", type=positive, help="the most runs of a served case (5) or of a compared one (3)")
    add("--small-model", default="HuggingFaceTB/SmolVLM-500M-Instruct", metavar="ID_OR_DIR")
    add("--set", action="append", default=[], metavar="NAME=VALUE", help="a setting for every Draftline server")
    add("--start-seconds", type=positive, default=900, help="a server that takes longer to start is left out")

    add = parser.add_argument_group("served cases").add_argument
    add("--served", action="store_true", help="run these instead of the gRPC cases")
    add("--prompts", type=_path, help="a data set of questions, such as Spec-Bench")
    add(
        "--url",
        type=_running_server,
        action="append",
        default=[],
        metavar="GROUP/NAME=URL[,METRICS_URL]",
        help="a running server, as in small/vLLM=http://127.0.0.1:8000; with a bare --placements, none is started",
    )
    add("--case-seconds", type=float, default=6, help="a load is not repeated past this much time on one server")
    add("--patience", type=positive, default=60, help="seconds of silence after which a request has failed")
    add("--gpu-gib", type=float, help="memory to plan the servers for; by default, most of what is free")
    add("--seed", type=int, default=random.randrange(10**9), help="by default a new one, so that no prompt is cached")
    add("--large-model", type=_path, metavar="PATH", help="instead of the 8B shape: a config, or a model's folder")
    add("--one-at-a-time", action="store_true", help="start and time each server alone, if two would not fit the GPU")
    add("--vllm-flag", action="append", default=[], metavar="FLAG", help="as in --vllm-flag=--quantization=fp8")
    add("--shrink", type=positive, default=1, help="divides clients, requests and tokens, for a trial on a CPU")

    options = parser.parse_args(arguments)
    if options.other_python and options.vllm_python and not options.served:
        parser.error("over gRPC, give either --other-python or --vllm-python")
    if options.url and not options.served:
        parser.error("--url needs --served")
    if options.url and options.one_at_a_time:
        parser.error("--one-at-a-time starts its own servers, so leave --url out")
    return options


def _path(text: str) -> Path:
    return Path(text).absolute()


def _program(text: str) -> str:
    if not (found := shutil.which(text)):
        raise argparse.ArgumentTypeError(f"{text} is no program")
    return str(_path(found))  # Not resolved: a link's place decides its environment.


def _running_server(text: str) -> tuple[str, str, Endpoint]:
    if not (match := re.fullmatch(rf"({'|'.join(GROUPS)})/([^=]+)=(https?://[^,/]+)/?(?:,(https?://.+))?", text)):
        raise argparse.ArgumentTypeError(f"expected {'|'.join(GROUPS)}/NAME=http://HOST:PORT, got {text!r}")
    return match[1], match[2], Endpoint(match[3], match[4])


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse_arguments(arguments)
    options.output.mkdir(parents=True, exist_ok=True)
    try:
        if options.served:
            failures = ServedSuite(options).run()
        else:
            with tempfile.TemporaryDirectory(prefix="draftline-benchmark-") as scratch:
                failures = (Comparison if options.other_python else GrpcSuite)(options, Path(scratch)).run()
    except DraftlineError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    if failures:
        print(f"{len(failures)} cases failed", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are stopped then too.
    sys.exit(main())
