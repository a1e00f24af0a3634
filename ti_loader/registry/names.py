"""Checks and parses names, namespaces and aliases, and references such as `name@3` that are made of them."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import quote

import regex

from ti_loader.errors import BadValueError
from ti_loader.prompts.triggers import key_of

LATEST = "latest"
MAX_ESCAPED = 200  # File systems stop at 255 bytes.
_NAME = regex.compile(r"(?!.*\.\.)[\p{L}\p{N}_][\p{L}\p{M}\p{N}_.+-]*")
_BRACKETED = re.compile(r"<([^<>\s]{1,420})>")


class ParsedReference(NamedTuple):
    """A reference split at its `@`. The selector is a version number, an alias or `latest`."""

    name: str
    selector: int | str


def _is_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text)) and len(quote(text)) <= MAX_ESCAPED


def _bare(text: str) -> str:
    key = key_of(text)
    return key[1:-1] if (key[:1], key[-1:]) == ("<", ">") else key


def checked_name(text: object) -> str:
    """Return a name in lower case and without outer angle brackets, or refuse one that is not valid."""
    if not isinstance(text, str) or not _NAME.fullmatch(name := _bare(text)):
        raise BadValueError(
            f"{text!r:.260} is not a valid name. Use letters, digits, '_', '-', '+' and single dots, and begin with "
            "a letter, a digit or '_'."
        )
    if not _is_name(name):
        raise BadValueError(
            f"{text!r:.260} is not a valid name: it takes {len(quote(name))} characters once percent-encoded, and the "
            f"limit is {MAX_ESCAPED}. An accented letter takes about 6, and a Chinese character 9. Shorten it."
        )
    return name


def checked_namespace(text: object) -> str:
    """Return a valid namespace unchanged. Capitals are refused, since lowering them could merge two customers."""
    if not isinstance(text, str) or not _is_name(text) or text != key_of(text) or text.endswith("."):
        raise BadValueError(
            f"{text!r:.260} is not a valid namespace. Use lower-case letters, digits, '_', '-', '+' and single inner "
            f"dots, up to {MAX_ESCAPED} characters once percent-encoded. For other ids, pass id.encode().hex()."
        )
    return text


def spelling_of(name: str, texts: Iterable[str]) -> str | None:
    """Return the first of the texts that is `name` with other capitals, without its angle brackets, or None."""
    spellings = (text.strip().removeprefix("<").removesuffix(">") for text in texts)
    return next((text for text in spellings if text != name and key_of(text) == name and _is_name(text)), None)


def trigger_for(name: object) -> str:
    """The trigger under which a name's embeddings are published and stored."""
    return f"<{checked_name(name)}>"


def name_for(trigger: str) -> str:
    """Return the default name for an embedding with this trigger. Spaces become hyphens."""
    return checked_name(key_of(trigger).replace(" ", "-"))


def checked_alias(text: object) -> str:
    alias = checked_name(text)
    if alias.isdecimal() or alias == LATEST:
        raise BadValueError(f"{text!r} cannot be an alias, since it already selects a version. Try 'prod'.")
    return alias


@lru_cache(maxsize=16384)
def _parsed(text: str) -> ParsedReference | None:
    name, at, selector = _bare(text).partition("@")
    if not _is_name(name) or (at and not _is_name(selector)):
        return None
    return ParsedReference(name, int(selector) if selector.isdecimal() else selector or LATEST)


def parse(text: object) -> ParsedReference:
    """Split a reference into its name and selector, or refuse one that is not valid."""
    if isinstance(text, str) and len(text) < 1000 and (reference := _parsed(text)):
        return reference
    raise BadValueError(f"{text!r:.260} is not a valid reference. Write name, name@3 or name@alias.")


def purge_target(text: str) -> tuple[str, int | None]:
    """Return the name and the version number to purge, where None means all versions.

    An alias is refused, because it could point at another version by the time a failed purge is run again.
    """
    name, selector = parse(text)
    if isinstance(selector, int):
        return name, selector
    if "@" in text:
        raise BadValueError(f"{text!r} may stand for another version later. Purge a number, as in {name}@3, or {name}.")
    return name, None


def find_references(text: str) -> Iterator[tuple[int, int, str]]:
    """Yield `(start, end, reference)` for each valid reference in angle brackets."""
    for match in _BRACKETED.finditer(text) if "<" in text else ():
        if _parsed(match[1]):
            yield match.start(), match.end(), match[1]
