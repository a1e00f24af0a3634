"""Reads the rows of a `metadata.csv` in the forms in which spreadsheets save one."""

import csv
import re
from collections.abc import Iterator
from itertools import zip_longest

from ti_loader.errors import BadValueError
from ti_loader.training.pictures import SUFFIXES

FILE_COLUMN = "filename"
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 20  # The header is within this many lines. A title, empty rows or Excel's `sep=,` may come first.


def column_name(text: str) -> str:
    """A form of a column's name for comparing, in which `file_name` and `File Name` are the same."""
    return re.sub(r"[\s_\"-]", "", text).lower()


def rows(lines: list[str], name: str) -> list[tuple[int, dict[str, str]]]:
    """Each row below the header, with the number of the line on which it begins."""
    above, delimiter = _header(lines, name)
    (_, header), *records = _records(lines[above:], delimiter, above, name)
    columns, found = list(map(column_name, header)), []
    for number, cells in records:
        if any(map(str.strip, cells[len(columns) :])):
            raise BadValueError(
                f"{name}, line {number}, has more cells than the header. Put a caption with commas in quotes."
            )
        if any(map(str.strip, cells)):
            found.append((number, dict(zip_longest(columns, cells[: len(columns)], fillvalue=""))))
    return found


def _header(lines: list[str], name: str) -> tuple[int, str]:
    """How many lines lie above the header, and what separates its cells."""
    for index, line in enumerate(lines[:_HEADER_WITHIN]):
        delimiter = max(_DELIMITERS, key=line.count)
        if FILE_COLUMN in map(column_name, line.split(delimiter)):
            return index, delimiter
    first = "".join(lines[:1]).strip()
    raise BadValueError(f"{name} begins with {first!r:.80}. Begin it with the header file_name,text.")


def _records(lines: list[str], delimiter: str, above: int, name: str) -> Iterator[tuple[int, list[str]]]:
    """Each record's line number and cells. `above` is the number of lines that come before these in the file.

    A quote that is not closed is refused, because it would swallow the rows below it, up to the next quote.
    """
    lines = [*lines, "\n"]  # Only a quote that is open to the end swallows this empty line.
    reader, start = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 0
    try:
        for cells in reader:
            swallowed = lines[start + 1 : reader.line_num]
            if swallowed and (reader.line_num == len(lines) or any(_is_row(line, delimiter) for line in swallowed)):
                raise csv.Error("a quote is not closed")
            yield above + start + 1, cells
            start = reader.line_num
    except csv.Error as error:
        raise BadValueError(
            f"{name}, line {above + start + 1}, is not valid CSV ({error}). End a cell that begins with a quote with "
            "another, and write a quote inside it twice."
        ) from error


def _is_row(line: str, delimiter: str) -> bool:
    """Whether a line names a picture, and so is a row of its own and not the rest of a long caption."""
    return any(cell.strip(' "\r\n').lower().endswith(SUFFIXES) for cell in line.split(delimiter))
