"""Reads captions from text files, JSON files and metadata tables, and holds the templates for pictures with none.

In each function, `name` is how an error message refers to the file or the row.
"""

import io
import json
from collections.abc import Mapping

from ti_loader.errors import BadValueError
from ti_loader.training import csv_rows

MAX_BYTES = 64 << 20
METADATA = ("metadata.jsonl", "metadata.csv")
TEMPLATES = {
    "object": (
        "a photo of a {}",
        "a picture of a {}",
        "a {}",
        "the {}",
        "a {}, seen from close by",
        "a {} in the middle of the frame",
        "a snapshot that shows a {}",
        "a sharp photo of the {}",
    ),
    "style": (
        "a picture in the style of {}",
        "artwork in the style of {}",
        "a scene, {} style",
        "an image made in the manner of {}",
        "an illustration by {}",
        "a detail of a work by {}",
    ),
}
_COLUMNS = ("text", "caption", "prompt")


def _text(data: bytes, name: str) -> str:
    refusal = f"{name} is not UTF-8 text. Save it again with that encoding."
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadValueError(refusal) from error
    if "\0" in text:  # UTF-16 can be valid as UTF-8, with a zero between its letters.
        raise BadValueError(refusal)
    return text


def from_file(data: bytes, name: str) -> list[str]:
    """The captions in a picture's text file. Each line that is not empty is one caption."""
    return [line.strip() for line in io.StringIO(_text(data, name), newline=None) if line.strip()]


def from_row(row: Mapping[str, object], name: str) -> list[str]:
    """The captions in a metadata row, whose caption column holds one text or a list of alternatives."""
    column = next((column for column in _COLUMNS if column in row), None)
    if column is None:
        raise BadValueError(f"{name} has no column {' or '.join(map(repr, _COLUMNS))}. Put the caption in one.")
    value = row[column]
    texts = value if isinstance(value, list) else [value or ""]
    stripped = [text.strip() for text in texts if isinstance(text, str)]
    if len(stripped) != len(texts):
        raise BadValueError(f"{name} has a caption that is not text. Put it in quotes.")
    return [text for text in stripped if text]


def from_json(data: bytes, name: str) -> list[str]:
    """The captions in a shard's JSON file. A file with no caption column gives none, and is not an error."""
    row = _columns(_parsed(_text(data, name), name))
    return [] if row.keys().isdisjoint(_COLUMNS) else from_row(row, name)


def _parsed(text: str, name: str) -> object:
    try:
        return json.loads(text)
    except ValueError as error:
        raise BadValueError(f"{name} is not valid JSON ({error}). Mend it.") from error


def from_table(data: bytes, name: str) -> list[tuple[str, list[str]]]:
    """Each row of a `metadata.jsonl` or `metadata.csv`, as its picture's file name and its captions."""
    lines = list(io.StringIO(_text(data, name), newline=""))
    if name.lower().endswith(".jsonl"):
        places = ((f"{name}, line {number},", line) for number, line in enumerate(lines, 1) if line.strip())
        rows = [(place, _columns(_parsed(line, place))) for place, line in places]
    else:
        rows = [(f"{name}, line {number},", row) for number, row in csv_rows.rows(lines, name)]
    if not rows:
        raise BadValueError(f"{name} has no rows. Write it again, or remove it to use templates.")
    return [(_file_name(row, place), from_row(row, place)) for place, row in rows]


def _file_name(row: Mapping[str, object], place: str) -> str:
    name = row.get(csv_rows.FILE_COLUMN)
    if not isinstance(name, str) or not name.strip():
        raise BadValueError(f"{place} has no 'file_name'. Name its picture there.")
    return name.strip()


def _columns(row: object) -> Mapping[str, object]:
    """A JSON object's fields, with their names normalised like a CSV file's columns. Other values have none."""
    return {csv_rows.column_name(key): value for key, value in row.items()} if isinstance(row, dict) else {}
