"""What commands print and write."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ti_loader.cli._advice import for_commands
from ti_loader.errors import BadValueError
from ti_loader.storage.folder import local_path, refuse_other_contents, write_file

_PLAIN_FROM = 200  # A table with more rows is printed as plain lines, since Rich takes a millisecond a row.


def printable(text: str) -> str:
    """Spell out control characters, so that text from a file cannot steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def say(text: object) -> None:
    """Print a line that may hold a trigger, a prompt or a file's name."""
    print(printable(str(text)))


def complain(message: object, *_: object) -> None:
    """Print a refusal or a warning on standard error."""
    print(f"ti-loader: {printable(for_commands(str(message)))}", file=sys.stderr)


def confirm(question: str) -> None:
    """Go on only if the user types yes."""
    print(f"{printable(question)} Type yes to go on: ", end="", file=sys.stderr, flush=True)
    if (sys.stdin.readline() if sys.stdin else "").strip().lower() not in ("y", "yes"):
        raise BadValueError("That was not confirmed, so nothing was changed. In a script, pass --yes.")


def shapes(pairs: Iterable[Sequence[int]]) -> str:
    return " + ".join(f"{rows}x{width}" for rows, width in pairs)


def _cell(name: str, value: Any) -> str:
    if name == "shapes":
        return shapes(value)
    if isinstance(value, Mapping):
        value = [f"{key}: {item}" for key, item in value.items()]
    text = ", ".join(map(str, value)) if isinstance(value, list | tuple) else "" if value is None else str(value)
    return printable(text[:12] if name == "digest" else text)


def show(
    rows: Sequence[Mapping[str, object]], columns: Sequence[str], *, as_json: bool = False, below: str = ""
) -> None:
    """Print every field as JSON, or some as a table. A pipe gets a line for each row, with tabs between cells.

    `below` names a field that is too long for a terminal's column. It follows the table, and is a pipe's last cell.
    """
    rows = [{**row, "error": for_commands(why)} if isinstance(why := row.get("error"), str) else row for row in rows]
    if as_json:
        print(json.dumps(rows, indent=2))
        return
    is_plain = not sys.stdout.isatty() or len(rows) > _PLAIN_FROM
    columns = [*columns, below] if below and is_plain else columns
    cells = [[_cell(name, row.get(name)) for name in columns] for row in rows]
    if is_plain:
        print("\n".join("\t".join(cell.replace("\n", " ") for cell in line) for line in [columns, *cells]))
        return
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*(Column(name, overflow="fold") for name in columns), box=box.SIMPLE_HEAD, pad_edge=False)
    for line in cells:
        table.add_row(*line)
    Console(markup=False, emoji=False, highlight=False).print(table)
    for row in (row for row in rows if row.get(below)):
        print(f"{columns[0]} {_cell(columns[0], row[columns[0]])}: {_cell(below, row[below])}")


def write_new(files: Mapping[Path, bytes], *, force: bool) -> None:
    """Write files, or none of them if one would replace other contents."""
    files = {local_path(path): data for path, data in files.items()}
    for path, data in () if force else files.items():
        refuse_other_contents(path, data)
    for path, data in files.items():
        write_file(path, data, durable=False)
