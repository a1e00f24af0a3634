"""Captions: from text files, from a metadata table, or from templates."""

import csv
import io
import json
from typing import Any

from ti_loader.errors import BadValueError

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
    row = _parsed(_text(data, name), name)
    return from_row(row, name) if isinstance(row, dict) and not row.keys().isdisjoint(_COLUMNS) else []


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
        rows = [(place, _parsed(line, place)) for place, line in places]
    else:
        rows = _csv_rows(lines, name)
    if not rows:
        raise BadValueError(f"{name} has no rows. Write it again, or remove it to use templates.")
    for place, row in rows:
        if not isinstance(row, dict) or not isinstance(row.get("file_name"), str):
            raise BadValueError(f"{place} has no 'file_name'. Name its picture there.")
        if None in row:
            raise BadValueError(f"{place} has more cells than the header. Put a caption with commas in quotes.")
    return [(row["file_name"].strip(), from_row(row, place)) for place, row in rows]


def _csv_rows(lines: list[str], name: str) -> list[tuple[str, Any]]:
    header = lines[0] if lines else ""
    reader = csv.DictReader(lines, delimiter=max(",;\t", key=header.count), skipinitialspace=True)
    try:
        reader.fieldnames = [column.strip().lower() for column in reader.fieldnames or ()]
        if "file_name" not in reader.fieldnames:
            raise BadValueError(f"{name} begins with {header.strip()!r:.80}. Begin it with the header file_name,text.")
        return [(f"{name}, line {reader.line_num},", row) for row in reader if any(row.values())]
    except csv.Error as error:
        raise BadValueError(f"{name}, line {reader.line_num}, is not valid CSV ({error}). Mend it.") from error
