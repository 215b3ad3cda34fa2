"""How each of the server's processes writes its log. A record's `extra` becomes fields, in text and in JSON."""

import json
import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from pythonjsonlogger.core import RESERVED_ATTRS
from pythonjsonlogger.json import JsonFormatter

from draftline.config.server import ServerSettings

PREFIX, INDENT = "draftline: ", "    "
RECORD_STARTS = {"text": PREFIX, "json": '{"level": '}

access_log = logging.getLogger("draftline.access")
_status_log = logging.getLogger("draftline.status")
_SHOWN = ("draftline", "uvicorn", "asyncio")
_STANDARD_FIELDS = frozenset(RESERVED_ATTRS)
_BARE_VALUE = re.compile(r"[!#-<>-~]+")


@contextmanager
def logging_to_stderr(server: ServerSettings, process: str) -> Iterator[None]:
    handler = logging.StreamHandler()
    handler.setFormatter(_json_formatter(process) if server.log_format == "json" else _TextFormatter())
    level = logging.getLevelNamesMapping()[server.log_level.upper()]
    levels = {
        logging.getLogger("draftline"): level,
        access_log: level if level == logging.DEBUG else logging.INFO if server.access_log else logging.ERROR,
        _status_log: logging.INFO,
    }
    for logger, own_level in levels.items():
        logger.setLevel(own_level)
    for name in _SHOWN:
        logging.getLogger(name).addHandler(handler)
    former_hook, threading.excepthook = threading.excepthook, _log_thread_failure
    try:
        yield
    finally:
        threading.excepthook = former_hook
        for name in _SHOWN:
            logging.getLogger(name).removeHandler(handler)
        for logger in levels:
            logger.setLevel(logging.NOTSET)


def announce(text: str, level: int = logging.INFO) -> None:
    """For the lines that scripts wait for, which have the same words at every level and in either format."""
    _status_log.log(level, "%s%s", PREFIX, text)


def _json_formatter(process: str) -> logging.Formatter:
    return JsonFormatter(
        ["levelname", "name", "message"],
        rename_fields={"levelname": "level", "name": "logger", "exc_info": "traceback"},
        static_fields={"process": process},
        timestamp="time",
    )


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        """Further lines are indented, so that nothing in a message can pass for a record."""
        return f"\n{INDENT}".join(super().format(record).splitlines())

    def formatMessage(self, record: logging.LogRecord) -> str:
        if record.name == _status_log.name:
            return record.message
        fields = {name: value for name, value in vars(record).items() if name not in _STANDARD_FIELDS}
        if fields:
            fields["time"] = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        level = "" if record.levelno == logging.INFO else f"{record.levelname}: "
        return " ".join([f"{PREFIX}{level}{record.message}", *(_field(*field) for field in fields.items())])


def _field(name: str, value: object) -> str:
    is_bare = isinstance(value, str) and _BARE_VALUE.fullmatch(value)
    return f"{name}={value if is_bare else json.dumps(value, default=str)}"


def _log_thread_failure(failure: threading.ExceptHookArgs) -> None:
    name = failure.thread.name if failure.thread else "without a name"
    logging.getLogger(__name__).error("the thread %s failed", name, exc_info=failure.exc_value)
