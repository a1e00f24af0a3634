"""HTML with which embeddings and reports show in a notebook. All text that comes from a file is escaped."""

from collections.abc import Collection, Mapping
from html import escape
from itertools import islice

_SHOWN = 200  # Rows of one table. A folder may hold thousands of files.
_LEFT = 'style="text-align: left"'


def box(title: str, *parts: str) -> str:
    """A heading above parts that are HTML already. The classes keep a notebook from reading `$` as mathematics."""
    return f'<div class="tex2jax_ignore mathjax_ignore"><b>{escape(title)}</b>{"".join(parts)}</div>'


def table(rows: Mapping[str, object]) -> str:
    """A row for each name that has a value."""
    filled = {name: value for name, value in rows.items() if value}
    cells = "".join(
        f"<tr><th {_LEFT}>{escape(str(name))}</th><td {_LEFT}>{escape(str(value))}</td></tr>"
        for name, value in islice(filled.items(), _SHOWN)
    )
    return f"<table>{cells}</table>{_rest(filled)}" if filled else ""


def words(texts: Collection[str]) -> str:
    return f"<p>{' '.join(f'<code>{escape(text)}</code>' for text in islice(texts, _SHOWN))}</p>{_rest(texts)}"


def folded(title: str, part: str) -> str:
    """A part that is HTML already, and shows after a click on its title. An empty one is left out."""
    return f"<details><summary>{escape(title)}</summary>{part}</details>" if part else ""


def _rest(items: Collection[object]) -> str:
    return f"<p>... and {len(items) - _SHOWN:,} more.</p>" if len(items) > _SHOWN else ""
