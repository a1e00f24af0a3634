"""Parses a request's body, finds its triggers and prepares it for the encoders. Nothing here waits."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from ti_loader.errors import BadValueError
from ti_loader.onnx.folder import ExportFolder
from ti_loader.onnx.running.conditioner import Conditioner, PreparedCall
from ti_loader.prompts import lexicon
from ti_loader.prompts.calls import PromptReader
from ti_loader.prompts.lexicon import Entry, Use
from ti_loader.prompts.syntax import located, syntax_named
from ti_loader.registry.references import LoadedVersion, ReferenceLoader, unclaimed, with_references
from ti_loader.serving.protocol import MAX_TRIGGERS, MAX_WINDOWS
from ti_loader.serving.vocabulary import ExportedVocabulary, windows_of

_FIELDS = ("prompt", "negative_prompt", "clip_skip", "syntax")


class ParsedRequest(NamedTuple):
    """A request, as far as it could be read.

    Attributes:
        prepared: The call for the encoders, or None while references are missing. Then fetch them, and read the request
            again.
        loaded: The version and the vectors of each reference that is in memory.
        missing: The references that are not in memory.
    """

    prepared: PreparedCall | None
    loaded: dict[str, LoadedVersion]
    missing: list[str]


class RequestReader:
    """Reads the requests of one worker. `syntax` applies to those that choose none."""

    def __init__(self, export: ExportFolder, conditioner: Conditioner, syntax: str | None) -> None:
        self._conditioner, self._syntax = conditioner, syntax
        self._vocabularies = {role: ExportedVocabulary(export, own) for role, own in conditioner.encoders.items()}

    def read(
        self, body: bytes, namespace: str | None, references: ReferenceLoader, known: Mapping[str, LoadedVersion]
    ) -> ParsedRequest:
        """Read a body, or raise `BadValueError`. `known` has the references that were resolved for it already."""
        fields, conditioner = _parsed(body), self._conditioner
        syntax = syntax_named(self._syntax if fields.get("syntax") is None else fields["syntax"])
        sides = conditioner.sides(fields.get("prompt"), fields.get("negative_prompt"))
        texts = [text for side in sides.values() for text in side]
        if len(texts) > 2 * MAX_WINDOWS:
            raise BadValueError(f"A request has {len(texts)} texts, and the limit is {MAX_WINDOWS} windows.")
        finder, readers = _TriggerFinder(references, known), []
        for index, (role, vocabulary) in enumerate(self._vocabularies.items()):
            find = partial(finder.find, vocabulary, index)
            uses = {text: located(text, syntax, find(syntax.unescaped(text)), find) for text in dict.fromkeys(texts)}
            _check_triggers(sum(map(len, uses.values())))
            readers.append(PromptReader(role, vocabulary.words, vocabulary.length, syntax, uses, {}, MAX_WINDOWS))
        if finder.missing:
            return ParsedRequest(None, finder.loaded, finder.missing)
        call = conditioner.plan(readers, sides, fields.get("clip_skip"), MAX_WINDOWS)
        return ParsedRequest(conditioner.prepare(call, partial(windows_of, namespace)), finder.loaded, [])


class _TriggerFinder:
    """Finds the triggers in one request's texts. A reference stands for the same version in all of them."""

    def __init__(self, references: ReferenceLoader, known: Mapping[str, LoadedVersion]) -> None:
        self._references, self.loaded = references, dict(known)
        self.missing: list[str] = []

    def find(self, vocabulary: ExportedVocabulary, index: int, text: str) -> list[Use]:
        """Find the triggers and references in a text, for the recipe's encoder number `index`."""
        uses = lexicon.find(text, [vocabulary.lexicon])
        if places := list(unclaimed(text, uses, vocabulary.words)):
            return with_references(text, uses, places, {name: self._entry(name, index) for _, _, name in places})
        return uses

    def _entry(self, name: str, index: int) -> Entry:
        """Return a reference's entry. A missing one gets an entry with no vectors, so the search can go on."""
        if name not in self.loaded and name not in self.missing:
            _check_triggers(len(self.loaded) + len(self.missing) + 1)
            if found := self._references.at_hand(name):
                self.loaded[name] = found
            else:
                self.missing.append(name)
        return self.loaded[name][1][index] if name in self.loaded else Entry(f"<{name}>", name)


def _check_triggers(count: int) -> None:
    if count > MAX_TRIGGERS:
        raise BadValueError(f"A request has at most {MAX_TRIGGERS} triggers. Send fewer prompts.")


def _parsed(body: bytes) -> dict[str, Any]:
    """Decode a body as a JSON object that has only the known fields. Their values are checked where they are used."""
    try:
        fields = json.loads(body)
        if b"\\u" in body:  # JSON can spell half a character, which no tokenizer takes.
            json.dumps(fields, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise BadValueError(f'The body is not valid JSON text ({error}). Send {{"prompt": "..."}}.') from error
    if not isinstance(fields, dict) or fields.keys() - set(_FIELDS):
        raise BadValueError(f"The body must be a JSON object with only these fields: {', '.join(_FIELDS)}.")
    return fields
