"""Reads prompts from CSV and TSV files, as spreadsheets save them."""

import csv
import logging
import re
import sys
from collections.abc import Iterator
from functools import cache
from itertools import islice
from pathlib import Path

from draftline.errors import SetupError
from draftline.textfiles import read_lines

_HEADER_WITHIN = 10
_EXCEL_SEPARATOR = re.compile(r'"?sep=(.)"?[,;]*\s*', re.IGNORECASE)


def table_prompts(path: Path) -> Iterator[str]:
    """The column headed `prompt`, or the only column."""
    csv.field_size_limit(sys.maxsize)  # The default, 128 KiB, is less than a long prompt.
    skipped, delimiter = _find_table(path)
    reader = csv.reader(islice(read_lines(path), skipped, None), delimiter=delimiter, strict=True)
    rows = (row for row in reader if any(map(str.strip, row)))

    def refusal(cause: str) -> SetupError:
        return SetupError(f"{path}, line {skipped + reader.line_num}: {cause}")

    try:
        first = next(rows, ["prompt"])
        names = [name.strip().lower() for name in first]
        if "prompt" not in names:
            if len(names) > 1:
                raise SetupError(f'{path} has no column headed "prompt"; for one prompt a line, name the file .txt')
            names = ["prompt"]
            yield first[0].strip()
        for row in rows:
            if len(row) != len(names):
                raise refusal(f"expected {len(names)} fields, got {len(row)}")
            if not (prompt := row[names.index("prompt")].strip()):
                raise refusal("the prompt is empty")
            yield prompt
    except csv.Error as error:
        raise refusal(f"not valid CSV: {error}") from error


def _find_table(path: Path) -> tuple[int, str]:
    """The number of lines above the table, and its delimiter."""
    filled = ((index, line) for index, line in enumerate(read_lines(path)) if line.strip())
    lines = list(islice(filled, _HEADER_WITHIN))
    start, delimiters = 0, "\t" if path.suffix.lower() == ".tsv" else ",;\t"
    if lines and (stated := _EXCEL_SEPARATOR.fullmatch(lines[0][1])):
        start, delimiters = lines.pop(0)[0] + 1, stated[1]
    above: list[str] = []
    for index, line in lines:
        delimiter = _header_delimiter([text for _, text in lines[len(above) :]], delimiters)
        # After an odd number of quotes, the line is inside a cell.
        if delimiter and "".join(above).count('"') % 2 == 0:
            if any(len(_cells([title], delimiter)) > 1 for title in above):
                raise SetupError(
                    f'{path} does not start with a column headed "prompt"; '
                    f"if line {index + 1} is the header, remove the lines above it"
                )
            if titles := tuple(title.strip() for title in above if _cells([title], delimiter)):
                _report_title(path, titles)
            return index, delimiter
        above.append(line)
    return start, max(delimiters, key="".join(above[:1]).count)


def _header_delimiter(lines: list[str], delimiters: str) -> str | None:
    """The one under which the first row has a cell `prompt`. Its other cells may hold any of them, or line breaks."""
    likeliest_first = sorted(delimiters, key=lines[0].count, reverse=True)
    return next((delimiter for delimiter in likeliest_first if "prompt" in _cells(lines, delimiter)), None)


def _cells(lines: list[str], delimiter: str) -> list[str]:
    """Those of the first row that are not blank, in lower case."""
    cells = next(csv.reader(lines, delimiter=delimiter))
    return [cell.strip().lower() for cell in cells if cell.strip()]


@cache
def _report_title(path: Path, lines: tuple[str, ...]) -> None:
    """Once, though the file is read anew for each pass."""
    logging.getLogger(__name__).warning("%s: skipped the title above the header: %s", path, " / ".join(lines))
