"""`draftline inspect`."""

import argparse
import json
from dataclasses import asdict
from typing import TYPE_CHECKING

from draftline.cli import serve

if TYPE_CHECKING:
    from draftline.inspection import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    serve.add_arguments(parser)  # So that any `serve` command can be tried as it stands.


def run(args: argparse.Namespace) -> int:
    settings = serve.settings_from(args)
    from draftline.inspection import inspect_model  # Loads torch, which `--help` should not wait for.

    report = inspect_model(settings)
    print(json.dumps(asdict(report), indent=2) if args.json else _as_text(report))
    return 0 if report.supported else 1


def _as_text(report: "Report") -> str:
    if not report.supported:
        return f"{report.model} is not supported: {report.reason}"
    weights = {"model": report.weight_bytes, "vision": report.vision_weight_bytes, "drafter": report.draft_weight_bytes}
    cache = {"model": report.kv_bytes_per_token, "drafter": report.draft_kv_bytes_per_token}
    unbuilt = report.longer_context_needs
    rows = {
        "Type": f"{report.model_type}, {'with' if report.images else 'without'} images",
        "Drafter": f"{report.drafter}" + (f", from {report.draft_source}" if report.draft_source else ""),
        "Context": f"{report.max_context:,} tokens"
        + (f"; more would need what is not built: {unbuilt}" if unbuilt else ""),
        "Weights": f"{_sizes(weights)}; in {_formats(report)}",
        "Each token": (_sizes(cache) or "nothing") + ("; the model's in FP8" if report.kv_cache_dtype == "fp8" else ""),
    }
    if report.sliding_window:
        rows["Window"] = f"{report.sliding_window:,} tokens, of {_size(report.sliding_kv_bytes_per_token)} more each"
    if report.state_bytes_per_sequence:
        rows["Each slot"] = f"recurrent state {_size(report.state_bytes_per_sequence)}"
    return "\n".join([f"{report.model} is supported: {report.reason}", *(f"  {k:<12}{v}" for k, v in rows.items())])


def _formats(report: "Report") -> str:
    if not report.quantisation:
        return str(report.dtype)
    if report.stays_packed:
        return f"{report.quantisation} and {report.dtype}"
    return f"{report.dtype}, expanded from {report.quantisation}"


def _sizes(parts: dict[str, int | None]) -> str:
    return ", ".join(f"{part} {_size(count)}" for part, count in parts.items() if count != 0)


def _size(count: int | None) -> str:
    if count is None:
        return "unknown"
    power = min(max((count.bit_length() - 1) // 10, 1), 3)
    return f"{count / 1024**power:,.1f} {'KMG'[power - 1]}iB"
