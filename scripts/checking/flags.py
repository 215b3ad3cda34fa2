"""Types of command-line values that only the scripts take."""

import argparse
from contextlib import suppress
from ipaddress import ip_address


def loopback_address(text: str) -> str:
    host, _, port = text.rpartition(":")
    with suppress(ValueError):
        if port.isdecimal() and (host == "localhost" or ip_address(host.strip("[]")).is_loopback):
            return text
    raise argparse.ArgumentTypeError(f"expected a loopback address and a port, such as 127.0.0.1:8001, got {text!r}")
