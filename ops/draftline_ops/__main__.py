"""Build the CUDA library, unless it is cached, and print its path."""

import argparse
import sys

from draftline_ops.build import DEFAULT_ARCHS, CudaLibraryError, build_library, visible_archs


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m draftline_ops", description=__doc__)
    parser.add_argument(
        "--arch",
        type=int,
        nargs="+",
        action="extend",
        help=f"compute capabilities, as in 90 (default: this host's GPUs, or else {DEFAULT_ARCHS})",
    )
    archs = set(parser.parse_args().arch or visible_archs() or DEFAULT_ARCHS)
    try:
        print(build_library(archs))
    except CudaLibraryError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
