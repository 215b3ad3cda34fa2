"""`draftline serve`."""

import argparse
import logging
import os
import tomllib
from operator import attrgetter
from pathlib import Path
from typing import Any

from draftline.config import Settings, load_settings
from draftline.errors import DraftlineError, SetupError
from draftline.launch.supervisor import Supervisor
from draftline.logs import announce, logging_to_stderr
from draftline.serving.environment import CONFIG_VARIABLE

_SPARE_HTTP_PORT = 8003
_FLAGS: dict[str, tuple[type, str, str]] = {
    "model": (str, "ID_OR_DIR", "the same as MODEL"),
    "draft": (str, "mtp|ngram|none|ID_OR_DIR", "the drafter; auto is mtp if there is a head, else ngram"),
    "target_device": (str, "DEVICE", "cpu, cuda or cuda:N; auto takes a GPU if there is one"),
    "draft_device": (str, "DEVICE", "auto is the target's"),
    "dtype": (str, "DTYPE", "float32, bfloat16 or float16; auto is bfloat16 on a GPU, else float32"),
    "quantize": (str, "fp8", "round a 16-bit model's layers to FP8 as they load, which changes its answers"),
    "engine.kv_cache_dtype": (str, "auto|fp8", "fp8 halves the KV cache, which changes the model's answers"),
    "image_size": (int, "PIXELS", "longest edge that images are resized to"),
    "speculation.num_draft_tokens": (int, "N", "draft length for requests that do not say"),
    "lora.adapter_dir": (str, "DIR", "a folder of LoRA adapters that requests pick by name"),
    "server.host": (str, "ADDRESS", "address to listen on"),
    "server.grpc_port": (int, "PORT", "Triton's gRPC port"),
    "server.http_port": (int, "PORT", f"Triton's HTTP port; {_SPARE_HTTP_PORT} if --port takes the default"),
    "server.metrics_port": (int, "PORT", "the Prometheus port"),
    "server.openai_port": (int, "PORT", "also serve the OpenAI API"),
    "server.health_port": (int, "PORT", "also answer GET /ready and GET /live"),
    "server.log_level": (str, "LEVEL", "debug, info, warning or error"),
    "server.log_format": (str, "FORMAT", "text or json"),
}
_SWITCHES = {
    "colocate": "run the target and the drafter in the orchestrator's process",
    "server.access_log": "log each request, without its content",
}
_ALIASES = {"quantize": ["--quantization"], "server.openai_port": ["--port"]}
_WHEN_UNSET = {
    "quantize": "as stored",
    "image_size": "the model's own",
    "speculation.num_draft_tokens": "chosen each round",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", nargs="?", metavar="MODEL", help="the target model: a Hugging Face id or a folder")
    parser.add_argument(
        "--config",
        type=Path,
        default=os.environ.get(CONFIG_VARIABLE) or None,
        metavar="FILE",
        help=f"TOML settings, which flags override (default: ${CONFIG_VARIABLE})",
    )
    for setting, (kind, metavar, meaning) in _FLAGS.items():
        default = attrgetter(setting)(Settings()) or _WHEN_UNSET.get(setting, "off")
        names, text = [_flag(setting), *_ALIASES.get(setting, [])], f"{meaning} (default: {default})"
        parser.add_argument(*names, dest=setting, type=kind, metavar=metavar, help=text)
    for setting, meaning in _SWITCHES.items():
        text = f"{meaning} (default: off)"
        parser.add_argument(_flag(setting), dest=setting, action=argparse.BooleanOptionalAction, help=text)
    parser.add_argument(
        "--set",
        type=_assignment,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="any other setting, such as engine.max_batch_size=32",
    )


def run(args: argparse.Namespace) -> int:
    settings = settings_from(args)
    with logging_to_stderr(settings.server, "launcher"):
        try:
            Supervisor(settings).run()
        except DraftlineError as error:
            announce(f"error: {error}", logging.ERROR)
            return 1
    return 0


def settings_from(args: argparse.Namespace) -> Settings:
    flags = {name: value for name in (*_FLAGS, *_SWITCHES) if (value := getattr(args, name)) is not None}
    if args.target is not None and flags.setdefault("model", args.target) != args.target:
        raise SetupError(f"give one model, not both {args.target} and --model {args.model}")
    overrides = dict(args.set) | flags
    for name, value in overrides.items():
        if isinstance(value, str) and value != value.encode(errors="replace").decode():
            raise SetupError(f"{name!r} must be UTF-8, got {value!r}")
    return load_settings(args.config, overrides | _room_for_the_gateway(args.config, overrides))


def _room_for_the_gateway(config: Path | None, overrides: dict[str, Any]) -> dict[str, int]:
    """`--port 8000` is how `vllm serve` is run, so Triton's HTTP gives way, unless it was put there by name."""
    port = overrides.get("server.openai_port")
    if port != Settings().server.http_port:
        return {}
    server = load_settings(config, overrides | {"server.openai_port": None}).server
    return {} if "http_port" in server.model_fields_set else {"server.http_port": _SPARE_HTTP_PORT}


def _flag(setting: str) -> str:
    return "--" + setting.rpartition(".")[2].replace("_", "-")


def _assignment(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    try:
        return name, tomllib.loads(f"value = {value}")["value"]
    except (ValueError, RecursionError):  # A string needs no quotes here.
        return name, value
