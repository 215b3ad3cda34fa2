"""The `draftline` command."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence

from draftline import __version__
from draftline.errors import DraftlineError
from draftline_client import RequestError

_COMMANDS = {
    "serve": ("draftline.cli.serve", "Start the server"),
    "inspect": ("draftline.cli.inspect", "Tell from its configs whether and how a model would be served"),
    "generate": ("draftline.cli.generate", "Stream an answer from a running server"),
    "train-head": ("draftline.training.command", "Train a draft head for a model"),
}
_INTERRUPTED, _PIPE_CLOSED = 130, 141


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(prog="draftline", description="Speculative decoding on Triton")
    parser.add_argument("--version", action="version", version=f"draftline {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (module_name, purpose) in _COMMANDS.items():
        subparser = commands.add_parser(name, help=purpose, description=purpose)
        if name in arguments[:1]:  # Only the chosen command pays for its imports.
            module = importlib.import_module(module_name)
            module.add_arguments(subparser)
            subparser.set_defaults(run=module.run)
    args = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Answers and paths hold any character, whatever the locale.
    try:
        return args.run(args) or 0
    except (DraftlineError, RequestError) as error:
        print(f"draftline: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # As under `head`. Python would flush once more on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
