"""Captions: from text files, from a metadata table, or from templates."""

import io
import json
from typing import Any

from ti_loader.errors import BadValueError
from ti_loader.training import tables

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
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise BadValueError(f"{name} is not UTF-8 text. Save it again with that encoding.")
    return text


def from_file(data: bytes, name: str) -> list[str]:
    """The captions of one picture, a line each."""
    return [line.strip() for line in io.StringIO(_text(data, name), newline=None) if line.strip()]


def from_row(row: dict[str, Any], name: str) -> list[str]:
    """The captions in a metadata row: a text, or a list of alternatives."""
    column = next((column for column in _COLUMNS if column in row), None)
    if column is None:
        raise BadValueError(f"{name} has no column {' or '.join(map(repr, _COLUMNS))}. Put the caption in one.")
    texts = row[column] if isinstance(row[column], list) else [row[column] or ""]
    if not all(isinstance(text, str) for text in texts):
        raise BadValueError(f"{name} has a caption that is not text. Put it in quotes.")
    return [text.strip() for text in texts if text.strip()]


def from_json(data: bytes, name: str) -> list[str]:
    """The captions in a shard's JSON file. One that holds other facts alone gives none."""
    row = _columns(_parsed(_text(data, name), name))
    return [] if row.keys().isdisjoint(_COLUMNS) else from_row(row, name)


def _parsed(text: str, name: str) -> Any:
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
        rows = [(f"{name}, line {number},", row) for number, row in tables.rows(lines, name)]
    if not rows:
        raise BadValueError(f"{name} has no rows. Write it again, or remove it to use templates.")
    for place, row in rows:
        if not isinstance(row.get(tables.FILE_COLUMN), str) or not row[tables.FILE_COLUMN].strip():
            raise BadValueError(f"{place} has no 'file_name'. Name its picture there.")
    return [(row[tables.FILE_COLUMN].strip(), from_row(row, place)) for place, row in rows]


def _columns(row: object) -> dict[str, Any]:
    """A JSON value's fields, named as a table's columns are."""
    return {tables.column_name(key): value for key, value in row.items()} if isinstance(row, dict) else {}
