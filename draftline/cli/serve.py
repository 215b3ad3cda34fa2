"""`draftline serve`."""

import argparse
import os
import tomllib
from pathlib import Path
from typing import Any

from draftline.config import Settings, load_settings
from draftline.launch.supervisor import Supervisor
from draftline.serving.environment import CONFIG_VARIABLE

_FLAGS: dict[str, tuple[type, str, str]] = {
    "model": (str, "ID_OR_DIR", "the target model"),
    "draft": (str, "mtp|ngram|none|ID_OR_DIR", "the drafter"),
    "target_device": (str, "DEVICE", "cpu, cuda or cuda:N"),
    "draft_device": (str, "DEVICE", "the target's, if not given"),
    "dtype": (str, "DTYPE", "float32, bfloat16 or float16"),
    "image_size": (int, "PIXELS", "longest edge that images are resized to"),
    "speculation.num_draft_tokens": (int, "N", "draft length for requests that do not say"),
    "server.host": (str, "ADDRESS", "address to listen on (default: loopback)"),
    "server.grpc_port": (int, "PORT", "default: 8001"),
    "server.http_port": (int, "PORT", "default: 8000"),
    "server.metrics_port": (int, "PORT", "default: 8002"),
    "server.openai_port": (int, "PORT", "also serve the OpenAI API"),
    "server.health_port": (int, "PORT", "also answer GET /ready and GET /live"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        type=Path,
        default=os.environ.get(CONFIG_VARIABLE) or None,
        metavar="FILE",
        help="TOML settings, which flags override",
    )
    for setting, (kind, metavar, meaning) in _FLAGS.items():
        flag = "--" + setting.rpartition(".")[2].replace("_", "-")
        parser.add_argument(flag, dest=setting, type=kind, metavar=metavar, help=meaning)
    parser.add_argument(
        "--colocate",
        action=argparse.BooleanOptionalAction,
        help="run the target and the drafter in the orchestrator's process",
    )
    parser.add_argument(
        "--set",
        type=_assignment,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="any other setting, such as engine.max_batch_size=32",
    )


def run(args: argparse.Namespace) -> None:
    Supervisor(settings_from(args)).run()


def settings_from(args: argparse.Namespace) -> Settings:
    flags = {name: value for name in (*_FLAGS, "colocate") if (value := getattr(args, name)) is not None}
    return load_settings(args.config, dict(args.set) | flags)


def _assignment(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    try:
        return name, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:  # A string needs no quotes here.
        return name, value
