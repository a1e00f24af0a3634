"""Writes a gallery's `index.html` from plain data. This module knows nothing of embeddings or models."""

import base64
import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from urllib.parse import quote

from ti_loader.errors import BadValueError
from ti_loader.storage.folder import exists, local_path, write_file

# The page holds this tag, by which a later run knows that it may replace the file.
_MARK = b'<meta name="generator" content="ti_loader">'


@dataclass(frozen=True)
class Picture:
    """A picture's file. The page shows a placeholder until the file exists.

    Attributes:
        file: Its path from the page's folder, with forward slashes.
        label: A word or two that are shown on top of the picture, such as "with".
        caption: A line that goes under it in the large view, such as its prompt and seed.
    """

    file: str
    label: str = ""
    caption: str = ""


@dataclass(frozen=True)
class Card:
    """One tile of the page, such as an embedding or a checkpoint. Its texts are searched, and never read as HTML.

    Attributes:
        title: Its heading.
        pictures: The card shows the first two, and its large view, which opens on a click, shows all.
        trigger: The text that the copy button copies. Without one there is no button.
        description: A paragraph about it.
        facts: Short lines on the card, as a value for each label.
        details: Further lines, which only the large view shows.
        badges: Single words, such as a version's aliases.
        note: What stands in place of the pictures if there are none.
        models: The choices of the model filter that show this card.
        folder: Its place in the folder filter, with forward slashes.
        best: Whether it is marked as the best.
    """

    title: str
    pictures: Sequence[Picture] = ()
    trigger: str = ""
    description: str = ""
    facts: Mapping[str, str] = field(default_factory=dict)
    details: Mapping[str, str] = field(default_factory=dict)
    badges: Sequence[str] = ()
    note: str = ""
    models: Sequence[str] = ()
    folder: str = ""
    best: bool = False


@dataclass(frozen=True)
class Group:
    """Cards that are duplicates of each other.

    Attributes:
        title: The group's heading, such as "Exact copies".
        members: The indices of its cards in the page's list of cards.
    """

    title: str
    members: Sequence[int]


@dataclass(frozen=True)
class Problem:
    """A file that could not be read or drawn.

    Attributes:
        name: The file's name.
        kind: The words that follow a count in the heading above it, such as "for another model" in "2 files for
            another model".
        reason: The whole error message.
    """

    name: str
    kind: str
    reason: str


def write_page(
    folder: str | os.PathLike[str],
    title: str,
    cards: Sequence[Card],
    *,
    summary: str = "",
    headline: Picture | None = None,
    groups: Sequence[Group] = (),
    problems: Sequence[Problem] = (),
    force: bool = False,
) -> Path:
    """Write `index.html`, which needs nothing but the pictures that it names: no server and no network.

    Args:
        folder: Where the page goes. The caller puts the pictures there.
        title: The page's heading.
        cards: The cards, in the order in which they are shown.
        summary: A line under the heading.
        headline: A picture above the cards, such as a plot.
        groups: The groups of duplicates.
        problems: The files that are listed with a reason.
        force: Replace an `index.html` that ti_loader did not write.

    Returns:
        The page's path.

    Raises:
        BadValueError: The folder is not local, or holds somebody else's `index.html`.

    Example:
        >>> card = Card("Step 40", [Picture("samples/40.png")], facts={"Validation loss": "0.081"}, best=True)
        >>> write_page("run", "<toy>", [card], headline=Picture("loss.png", caption="The loss by step"))
        PosixPath('run/index.html')
    """
    path = page_in(folder, force=force)
    style, script, template = (_asset(name) for name in ("page.css", "page.js", "page.html"))
    import jinja2  # `inspect` uses this package too, and should not wait for it.

    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "default": _plain}
    html = environment.from_string(template).render(
        title=title,
        summary=summary,
        headline=headline and _plain(headline),
        contents={"cards": list(cards), "groups": list(groups), "problems": list(problems)},
        style=style,
        script=script,
        style_hash=_policy_hash(style),
        script_hash=_policy_hash(script),
    )
    write_file(path, html.encode(errors="replace"), durable=False)
    return path


def page_in(folder: str | os.PathLike[str], *, force: bool = False) -> Path:
    """The path of a folder's `index.html`. Without `force`, one that ti_loader did not write is refused."""
    path = local_path(folder) / "index.html"
    if exists(path) and not force and _MARK not in path.read_bytes():
        raise BadValueError(f"{path} exists, and is not a gallery. Move it, or choose another folder.")
    return path


def _asset(name: str) -> str:
    return (files(__package__) / "web" / name).read_text(encoding="utf-8")


def _policy_hash(text: str) -> str:
    """The hash by which the page's content security policy allows its own script or style, and no other."""
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _plain(value: object) -> dict[str, object]:
    """A card, picture, group or problem as JSON data.

    Dicts become lists of pairs, because JavaScript reorders keys that look like numbers.
    """
    if isinstance(value, Picture):
        return vars(value) | {"file": "./" + quote(os.fsencode(value.file))}
    return {name: list(item.items()) if isinstance(item, Mapping) else item for name, item in vars(value).items()}
