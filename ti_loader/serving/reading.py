"""From a request's body to a job for the encoders, with all the waiting on the registry that this takes.

A job holds its vectors before it joins a batch, so no batch ever waits for S3.
"""

import json
import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from ti_loader.errors import BadValueError, TILoaderError
from ti_loader.onnx.folder import ExportFolder
from ti_loader.onnx.running.conditioner import Conditioner, Job
from ti_loader.prompts import lexicon
from ti_loader.prompts.calls import Reader
from ti_loader.prompts.lexicon import Entry, Use
from ti_loader.prompts.syntax import Syntax, located, syntax_named
from ti_loader.registry import Registry
from ti_loader.registry.references import Loaded, References, unclaimed, with_references
from ti_loader.serving import protocol
from ti_loader.serving.metrics import Metrics
from ti_loader.serving.protocol import Refusal
from ti_loader.serving.vocabulary import ExportedVocabulary, array_entries, windows_of
from ti_loader.threads.background import in_thread
from ti_loader.threads.parallel import each
from ti_loader.threads.recent import Recent

MAX_LOADED = 1024  # Versions in memory, of all namespaces together.
MAX_NAMESPACES = 4096
_FIELDS = ("prompt", "negative_prompt", "clip_skip", "syntax")
# The registry's own messages name its location and other names, so they go to the log alone.
_REGISTRY_MESSAGES = {
    404: "is not in the registry. Check its name, and its version or alias.",
    502: "cannot be read, because the registry is damaged or misconfigured. The server's log has the cause.",
    503: "is not cached, and the registry cannot be reached. Try again shortly.",
}
_log = logging.getLogger(__name__)


class Request(NamedTuple):
    """A request that is ready to be encoded, with the version that each of its references stood for."""

    job: Job
    versions: dict[str, int]


class Reading:
    """Reads the requests of one worker. `syntax` is for those that choose none."""

    def __init__(
        self, export: ExportFolder, conditioner: Conditioner, registry: Registry, syntax: str | None, metrics: Metrics
    ) -> None:
        self._conditioner, self._syntax, self._metrics = conditioner, syntax, metrics
        self._vocabularies = {role: ExportedVocabulary(export, own) for role, own in conditioner.encoders.items()}
        self._root = References(registry, partial(array_entries, list(conditioner.encoders.values())), MAX_LOADED)
        self._namespaces: Recent[References] = Recent(MAX_NAMESPACES)

    async def read(self, body: bytes, namespace: str | None) -> Request:
        """Raises `BadValueError` for a bad request, and `Refusal` for a reference that cannot be had."""
        fields, conditioner = _parsed(body), self._conditioner
        syntax = syntax_named(self._syntax if fields.get("syntax") is None else fields["syntax"])
        sides = conditioner.sides(fields.get("prompt"), fields.get("negative_prompt"))
        texts = [text for side in sides.values() for text in side]
        if len(texts) > 2 * protocol.MAX_WINDOWS:
            raise BadValueError(f"A request has {len(texts)} texts, and the limit is {protocol.MAX_WINDOWS} windows.")
        texts, references = list(dict.fromkeys(texts)), self._root
        if namespace is not None:
            references = self._namespaces.fetched(namespace, lambda _: self._root.namespace(namespace))
        loaded: dict[str, Loaded | None] = {}
        readers = self._readers(texts, syntax, references, loaded)
        missing = [name for name, found in loaded.items() if found is None]
        self._metrics.looked_up(len(loaded) - len(missing), len(missing))
        if missing:
            with self._metrics.registry_seconds.time():
                loaded.update(await in_thread(partial(_fetched, references, missing)))
            readers = self._readers(texts, syntax, references, loaded)
        call = conditioner.plan(readers, sides, fields.get("clip_skip"), protocol.MAX_WINDOWS)
        versions = {name: found[0].version for name, found in loaded.items() if found}
        return Request(conditioner.prepare(call, windows_of), versions)

    def _readers(
        self, texts: Sequence[str], syntax: Syntax, references: References, loaded: dict[str, Loaded | None]
    ) -> list[Reader]:
        """What each encoder finds in each text. It never waits.

        Each reference is noted in `loaded`. One that is not in memory is None there, and its use has no vectors.
        """

        def entry(name: str, index: int) -> Entry:
            if name not in loaded:
                _check_triggers(len(loaded) + 1)
                loaded[name] = references.at_hand(name)
            return found[1][index] if (found := loaded[name]) else Entry(f"<{name}>", name)

        def find(vocabulary: ExportedVocabulary, index: int, text: str) -> list[Use]:
            uses = lexicon.find(text, [vocabulary.lexicon])
            if places := list(unclaimed(text, uses)):
                return with_references(text, uses, places, {name: entry(name, index) for _, _, name in places})
            return uses

        readers = []
        for index, (role, vocabulary) in enumerate(self._vocabularies.items()):
            finder = partial(find, vocabulary, index)
            uses = {text: located(text, syntax, finder(syntax.unescaped(text)), finder) for text in texts}
            _check_triggers(sum(map(len, uses.values())))
            readers.append(Reader(role, vocabulary.words, vocabulary.length, syntax, uses, {}))
        return readers


def _check_triggers(count: int) -> None:
    if count > protocol.MAX_TRIGGERS:
        raise BadValueError(f"A request has at most {protocol.MAX_TRIGGERS} triggers. Send fewer prompts.")


def _fetched(references: References, names: Sequence[str]) -> Mapping[str, Loaded]:
    """These references, fetched at the same time and under one deadline."""
    until = references.deadline()

    def fetch(name: str) -> tuple[str, Loaded]:
        try:
            return name, references.load(name, until, suggest=False)
        except TILoaderError as error:
            if (status := protocol.status_of(error)) not in _REGISTRY_MESSAGES:
                raise
            if status != 404:
                _log.warning("%s", error)
            raise Refusal(status, f"<{name}> {_REGISTRY_MESSAGES[status]}") from error

    return dict(each(fetch, names))


def _parsed(body: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(body)
        json.dumps(fields, ensure_ascii=False).encode()  # JSON can spell half a character, which no tokenizer takes.
    except (ValueError, RecursionError) as error:
        raise BadValueError(f'The body is not valid JSON text ({error}). Send {{"prompt": "..."}}.') from error
    if not isinstance(fields, dict) or fields.keys() - set(_FIELDS):
        raise BadValueError(f"The body must be a JSON object with only these fields: {', '.join(_FIELDS)}.")
    return fields
