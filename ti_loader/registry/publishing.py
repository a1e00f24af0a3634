"""From sources to new versions. This is the part of the registry that imports torch."""

import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any

from ti_loader import formats
from ti_loader.embedding import Embedding, changed
from ti_loader.errors import BadValueError, NotFoundError, TILoaderError
from ti_loader.formats.limits import MAX_FILE
from ti_loader.prompts.triggers import key_of
from ti_loader.registry import layout, names, purging
from ti_loader.registry.files import embedding_of
from ti_loader.registry.reader import CorruptedError, stored_blob
from ti_loader.registry.record import Record, Stamp, checked_note
from ti_loader.registry.values import PublishReport, Version
from ti_loader.registry.writer import Writer, put
from ti_loader.sources import Reading, Sources, read_sources, warn_of_skipped
from ti_loader.storage.base import Store
from ti_loader.storage.memory import DataBlob, is_data
from ti_loader.threads.parallel import each

if TYPE_CHECKING:
    from boto3 import Session


@dataclass(frozen=True)
class Draft:
    """A version before it has a number: its file, and what its record says of it."""

    name: str
    data: bytes
    facts: Mapping[str, Any]


def read(source: Sources, name: str | None, session: "Session | None") -> Reading:
    """What a source holds. If the caller names it, it is one embedding."""
    if name is None:
        return read_sources(source, boto3_session=session)
    trigger = names.trigger_for(name)
    if is_data(source):
        source = DataBlob(source, MAX_FILE).as_file()
    if is_data(source) or isinstance(source, str | os.PathLike | Embedding):
        with suppress(BadValueError):  # Read under the name, it would lose its own triggers.
            reading = read_sources(source, boto3_session=session)
            if [(item.named, len(item.embeddings)) for item in reading.items] == [(True, 1)]:
                return reading
    return read_sources({trigger: source}, boto3_session=session)


def publish(
    writer: Writer, namespace: str | None, reading: Reading, name: str | None, description: str | None, note: str | None
) -> PublishReport:
    """Publish all that was read. A file of a folder that cannot be published is skipped."""
    description, note = checked_note(description, "description"), checked_note(note)
    embeddings, skipped = reading.select(_check_texts, key=lambda trigger: names.name_for(name or trigger))
    optional = {item.source for item in reading.items if not item.named}

    def add(embedding: Embedding) -> dict[str, int]:
        draft = _draft(embedding, name, description)
        try:
            return {draft.name: _Publication(writer, namespace, draft, Stamp.new(note)).run()}
        except BadValueError as error:
            if embedding.source is None or embedding.source not in optional:
                raise
            skipped.add(embedding.source, error)
            return {}

    writer.prepare(namespace)
    results = each(add, embeddings, label="Publishing")
    warn_of_skipped(skipped)
    return PublishReport({own: version for result in results for own, version in result.items()}, skipped)


def _check_texts(embedding: Embedding, _is_named: bool) -> None:
    """A file holds its texts as UTF-8, which has no form for half a character."""
    for text in map(str, (*embedding.aliases, *embedding.row_triggers, *chain(*embedding.metadata.items()))):
        if text.encode(errors="replace").decode() != text:
            raise BadValueError(
                f"{embedding.label} has {text!r:.100} in its triggers or metadata, which is not valid Unicode. "
                "Correct it, or leave it out."
            )


def _draft(embedding: Embedding, given: str | None, description: str | None) -> Draft:
    name = names.name_for(given or embedding.trigger)
    trigger, own = names.trigger_for(name), (embedding.trigger, *embedding.aliases)
    aliases = list({key_of(text): text for text in own if key_of(text) != trigger}.values())
    metadata = {str(key): str(value) for key, value in embedding.metadata.items()}
    stored = changed(embedding, trigger=trigger, alias=None, more_aliases=tuple(aliases), metadata=metadata)
    data = formats.write(stored)
    facts = {
        "digest": hashlib.sha256(data).hexdigest(),
        "vectors_digest": embedding.digest,
        "size": len(data),
        "shapes": list(map(list, embedding.shapes)),
        "origin": embedding.source,
        "description": description,
        "triggers": [*aliases, *embedding.row_triggers],
        "metadata": metadata,
        "spelling": names.spelling_of(name, (given or "", *own)),
    }
    return Draft(name, data, facts)


class _Publication:
    """One publish: the file is uploaded first, and then the record is made to name it.

    A purge in between may remove the file. But it also changes the record, and so the key that the file must have.
    """

    def __init__(self, writer: Writer, namespace: str | None, draft: Draft, stamp: Stamp) -> None:
        self.writer, self.draft, self.stamp = writer, draft, stamp
        self.address = layout.Address(namespace, draft.name)
        self.store: Store = writer.records.store(namespace)
        self.number = 0
        self.uploaded: set[str] = set()

    def run(self) -> int:
        record = self.writer.update(self.address, self.stamp, self._change)
        if record.purges and len(self.uploaded) > record.has(self.stamp):  # An upload is left over from a lost race.
            with suppress(TILoaderError):  # A publisher need not be allowed to delete. The next purge does it then.
                purging.erase_files(self.store, record)
        return self.number

    def _change(self, record: Record) -> Record | None:
        if record.deleted:
            raise BadValueError(
                f"{record.name!r} was deleted, and a new version would bring its old ones back. Restore it first "
                f"(`ti-loader delete --undo {record.name}`), or purge it (`ti-loader purge {record.name}`)."
            )
        digest = self.draft.facts["digest"]
        if self._repeats(record):
            stored, newest = self._newest_file(record), record.version(record.newest)
            if stored and (newest.digest == digest or self._has_encoders_of(newest, stored)):
                self.number = record.newest
                return record
            if newest.digest == digest:
                self._upload(record.blob_key(record.newest))
                return None  # The next attempt finds it repaired, or finds that a purge was the cause.
        key = layout.blob_key(record.name, digest, record.purges)
        if key not in self.uploaded and not self._upload(key):
            return None
        self.number = len(record.versions) + 1
        return record.with_version(self.draft.facts, self.stamp)

    def _upload(self, key: str) -> bool:
        if is_there := put(self.store, key, self.draft.data):
            self.uploaded.add(key)
        return is_there

    def _repeats(self, record: Record) -> bool:
        """Whether the newest version has these vectors. One with no triggers does not stand for a source with some."""
        if not record.newest:
            return False
        newest, facts = record.version(record.newest), self.draft.facts
        is_same = newest.vectors_digest == facts["vectors_digest"] and list(map(list, newest.shapes)) == facts["shapes"]
        return is_same and bool(newest.triggers or not facts["triggers"])

    def _has_encoders_of(self, version: Version, data: bytes) -> bool:
        """Only the file tells which encoders a version's vectors are for."""
        return embedding_of(version, data).encoders == embedding_of(version, self.draft.data).encoders

    def _newest_file(self, record: Record) -> bytes | None:
        """None if it is missing or corrupted."""
        with suppress(NotFoundError, CorruptedError):
            return stored_blob(self.store, record, record.newest)
        return None
