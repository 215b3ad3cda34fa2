"""Triton 2.51 starts Python in the C locale, whatever the environment says, so that file names, variables and text
files are all taken for ASCII. Nothing can change a running interpreter's file system encoding."""

import codecs
import io
import locale
import os
import sys

_escape_surrogates = codecs.lookup_error("surrogateescape")


def use_utf8() -> None:
    """Call it before importing a library that reads variables, such as the home folder."""
    locale.setlocale(locale.LC_CTYPE, "C.UTF-8")
    codecs.register_error("surrogateescape", _encode_the_rest)
    os.environ.decodevalue = lambda value: value.decode(errors="surrogateescape")  # type: ignore[attr-defined]
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


def _encode_the_rest(error: UnicodeError) -> tuple[str | bytes, int]:
    """File names are encoded with this handler."""
    if isinstance(error, UnicodeEncodeError) and error.encoding == "ascii":
        return error.object[error.start : error.end].encode(errors="surrogateescape"), error.end
    return _escape_surrogates(error)  # type: ignore[arg-type]
