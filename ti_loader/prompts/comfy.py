"""Parses the prompt syntax of ComfyUI, including its `embedding:name` prefix."""

import re
from collections.abc import Callable, Iterator, Sequence

from ti_loader.errors import BadValueError
from ti_loader.prompts import triggers
from ti_loader.prompts.lexicon import Entry, Use
from ti_loader.prompts.markup import EMPHASIS, WeightedSpans, check_depth

PREFIX = re.compile(r"\bembedding:")
_BRACKET = re.compile(r"[()]")
_FOLDERS = re.compile(r"(?:[^\s,():/\\]*+[/\\])*+")
_NAME = re.compile(r'[^\s,():\[\]|"\u3001\uff0c]*')  # The last two are the commas of Chinese and Japanese.
_EXTENSION = re.compile(r"\.(?:safetensors|sft|pti|pth|pt|bin|ckpt)\b", re.IGNORECASE)


def parse(masked: str, text: str) -> list[WeightedSpans]:
    """Split a prompt into weighted pieces. `masked` is `text` with its triggers and escapes hidden.

    Round brackets multiply the weight of what they hold by 1.1, and `(words:1.3)` sets it to that number.
    """
    return list(_pieces(masked, 0, len(masked), 1.0, 0))


def _pieces(masked: str, start: int, end: int, weight: float, depth: int) -> Iterator[WeightedSpans]:
    check_depth(depth)
    for first, last in _outermost(masked, start, end):
        if last - first < 2 or masked[first] + masked[last - 1] != "()":
            yield WeightedSpans([(first, last)], weight)
            continue
        colon = masked.rfind(":", first + 2, last - 1)
        given = _number(masked[colon + 1 : last - 1]) if colon >= 0 else None
        inner = (last - 1, weight * EMPHASIS) if given is None else (colon, given)
        yield from _pieces(masked, first + 1, *inner, depth + 1)


def _outermost(masked: str, start: int, end: int) -> list[tuple[int, int]]:
    """Cut the text from `start` to `end` before and after each outermost pair of brackets.

    As in ComfyUI, a closing bracket with no partner still lowers the depth, so the pair after it is text.
    """
    cuts, depth = [start], 0
    for match in _BRACKET.finditer(masked, start, end):
        depth += 1 if match[0] == "(" else -1
        check_depth(depth)
        if (match[0], depth) in (("(", 1), (")", 0)):
            cuts.append(match.start() if depth else match.end())
    return [(first, last) for first, last in zip(cuts, [*cuts[1:], end], strict=True) if first < last]


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def with_prefixes(text: str, uses: Sequence[Use], find: Callable[[str], list[Use]]) -> list[Use]:
    """Return the uses in a text, with each whole `embedding:folder/name.pt` made into one use.

    A name that is not a trigger is tried as `<name>`, which may also be a registry reference. `find` looks that up.
    """
    by_start = {use.start: use for use in uses}
    named: list[Use] = []
    for prefix in PREFIX.finditer(text):
        if named and prefix.start() < named[-1].end:
            continue
        start = name_start(text, prefix)
        file = text[start : _end_of(_NAME, text, start)].rstrip(".;!?")
        name = file[: found.start()] if (found := _EXTENSION.search(file)) and found.end() == len(file) else file
        use = by_start.get(prefix.end()) or by_start.get(start)
        if use and use.end >= start + len(name):
            end = _end_of(_EXTENSION, text, use.end)
        elif len(bracketed := find(f"<{name}>")) == 1 and bracketed[0].start == 0:
            use, end = bracketed[0], start + len(file)
        else:
            raise BadValueError(
                f"{'embedding:' + file!r:.280} names no embedding that is loaded. Check it, or load it."
            )
        if prefix.end() not in by_start:
            _check_folder(text[prefix.end() : start], text[prefix.start() : end], use.entry)
        named.append(Use(prefix.start(), end, text[prefix.start() : end], use.entry, use.rows))
    return triggers.longest([*named, *uses], len(text)) if named else list(uses)


def name_start(text: str, prefix: re.Match[str]) -> int:
    """Return the index at which the name after an `embedding:` begins, past any folders."""
    return _end_of(_FOLDERS, text, prefix.end())


def _check_folder(folder: str, typed: str, entry: Entry) -> None:
    """Refuse a folder that the embedding was not loaded from, since that folder may hold another file of its name."""
    source = entry.embedding.source if entry.embedding and not entry.spelling else None
    if folder and source:
        wanted, path = (triggers.key_of(own.replace("\\", "/")) for own in (folder, source))
        if not f"/{path}".rpartition("/")[0].endswith(f"/{wanted.strip('/')}"):
            raise BadValueError(
                f"{typed!r:.280} names a folder, but {entry.trigger!r} was loaded from {source}. If that is the one "
                "you mean, leave the folder out. Otherwise load the other file under a trigger of its own."
            )


def _end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start
