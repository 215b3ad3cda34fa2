"""Passes on what the server's processes print."""

import logging
import re
import sys
from contextlib import suppress

from draftline.config.server import ServerSettings
from draftline.logs import INDENT, RECORD_STARTS
from draftline.serving.environment import Notices

log = logging.getLogger(__name__)

# What Triton says on every host without a GPU, and the hub's client in every process that finds its files cached.
_NOISE = (
    "Fetching ",
    "CUDA driver version is insufficient",
    "CudaDriverHelper has not been initialized",
    "Cannot get CUDA device count",
    "no pinned memory pool",
    "Forcing CPU only input tensors",
)
_TRITONS_LINE = re.compile(r"([EWI])\d{4}")
_TRITONS_LEVELS = {"E": logging.ERROR, "W": logging.WARNING, "I": logging.INFO}


class Output:
    """Of one process group."""

    def __init__(self, server: ServerSettings, notices: Notices) -> None:
        self._format = server.log_format
        self._notices = notices
        self._is_muted = self._is_in_record = False

    def show(self, line: str) -> None:
        """After a reported failure, Triton would only repeat it with a stack trace."""
        tritons = _TRITONS_LINE.match(line)
        if tritons and self._notices.read("failed") is not None:
            self._is_muted = True
        is_ours = line.startswith(RECORD_STARTS[self._format]) or (self._is_in_record and line.startswith(INDENT))
        self._is_in_record = is_ours and self._format == "text"
        if not is_ours and (self._is_muted or line.isspace() or any(noise in line for noise in _NOISE)):
            return
        if self._format == "json" and not is_ours:
            # Past the level: whoever asks Triton for its verbose log wants to see it.
            level = _TRITONS_LEVELS[tritons[1]] if tritons else logging.WARNING
            log.handle(log.makeRecord(log.name, level, "", 0, line.rstrip(), (), None))
        else:
            with suppress(OSError):  # Reading must go on with no one to tell, or the pipe would fill and block.
                print(line, end="", file=sys.stderr, flush=True)
