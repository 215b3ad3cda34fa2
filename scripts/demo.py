"""Starts a server, streams its answer about a picture, and stops it. Other flags go to `draftline serve`."""

import argparse
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

from draftline import cli
from draftline.launch.ports import free_ports
from draftline_client import Client

_SAMPLE = Path(__file__).resolve().parents[1] / "examples" / "sample.png"
_ONE_TILE = "512"  # SmolVLM's usual 13 to 17 tiles are slow on a CPU.


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--image", type=Path, default=_SAMPLE, metavar="FILE")
    parser.add_argument("--question", default="Describe this picture in detail.", metavar="TEXT")
    parser.add_argument("--max-tokens", default="160", metavar="N")
    args, serve_flags = parser.parse_known_args()
    if not args.image.is_file():
        parser.error(f"--image must be a file, but {args.image} is none")

    grpc_port, http_port, metrics_port = free_ports(3)
    url = f"127.0.0.1:{grpc_port}"
    command = [sys.executable, "-m", "draftline", "serve"]
    command += ["--set=server.load_log_seconds=0"]  # The log shares the terminal with the streamed answer.
    command += [] if torch.cuda.is_available() else ["--image-size", _ONE_TILE]
    command += [*serve_flags, f"--grpc-port={grpc_port}", f"--http-port={http_port}", f"--metrics-port={metrics_port}"]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with subprocess.Popen(command) as server:
        try:
            if not _becomes_ready(server, url):
                return server.returncode or 1
            print(f"\nPicture: {args.image}\nQuestion: {args.question}\n", flush=True)
            flags = [f"--image={args.image}", f"--url={url}", f"--max-tokens={args.max_tokens}"]
            return cli.main(["generate", *flags, "--", args.question])
        except KeyboardInterrupt:
            return 128 + signal.SIGINT
        finally:
            server.send_signal(signal.SIGINT)
            server.wait()


def _becomes_ready(server: subprocess.Popen[bytes], url: str) -> bool:
    """No time limit: the first start downloads the model."""
    with Client(url) as client:
        while server.poll() is None:
            if client.is_ready():
                return True
            time.sleep(0.5)
    return False


if __name__ == "__main__":
    sys.exit(main())
