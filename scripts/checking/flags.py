"""Types of command-line values."""

import argparse
from contextlib import suppress
from ipaddress import ip_address


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, got {text!r}")
    return int(text)


def draft_length(text: str) -> int | None:
    if text != "auto" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected auto or a whole number from 0 up, got {text!r}")
    return None if text == "auto" else int(text)


def loopback_address(text: str) -> str:
    host, _, port = text.rpartition(":")
    with suppress(ValueError):
        if port.isdecimal() and (host == "localhost" or ip_address(host.strip("[]")).is_loopback):
            return text
    raise argparse.ArgumentTypeError(f"expected a loopback address and a port, such as 127.0.0.1:8001, got {text!r}")
