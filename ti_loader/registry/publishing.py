"""Reads embeddings from sources, and publishes each as a new version of its name."""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING

from ti_loader import formats
from ti_loader.embedding import Embedding, changed
from ti_loader.errors import BadValueError, NotFoundError, TILoaderError
from ti_loader.formats.limits import MAX_FILE
from ti_loader.prompts.triggers import key_of
from ti_loader.registry import layout, names, purging
from ti_loader.registry.decoding import embedding_of
from ti_loader.registry.reader import CorruptedError, stored_blob
from ti_loader.registry.record import ChangeStamp, Record, VersionFacts, checked_note
from ti_loader.registry.values import PublishReport, Version
from ti_loader.registry.writer import RecordWriter, put
from ti_loader.sources import SourceContents, Sources, read_sources, warn_of_skipped
from ti_loader.storage.base import Store
from ti_loader.storage.memory import DataBlob, is_data
from ti_loader.threads.parallel import each

if TYPE_CHECKING:
    from boto3 import Session


@dataclass(frozen=True)
class PendingVersion:
    """A version that has no number yet: its file, and the facts that the record will hold about it."""

    name: str
    data: bytes
    facts: VersionFacts


def read(source: Sources, name: str | None, session: "Session | None") -> SourceContents:
    """Read what a source holds. If the caller gives a name, the source must be one embedding."""
    if name is None:
        return read_sources(source, boto3_session=session)
    trigger = names.trigger_for(name)
    if is_data(source):
        source = DataBlob(source, MAX_FILE).as_file()
    if is_data(source) or isinstance(source, str | os.PathLike | Embedding):
        with suppress(BadValueError):  # Try without the name first, since a given name replaces the source's triggers.
            reading = read_sources(source, boto3_session=session)
            if [(item.named, len(item.embeddings)) for item in reading.items] == [(True, 1)]:
                return reading
    return read_sources({trigger: source}, boto3_session=session)


def publish(
    writer: RecordWriter,
    namespace: str | None,
    reading: SourceContents,
    name: str | None,
    description: str | None,
    note: str | None,
) -> PublishReport:
    """Publish every embedding that was read. A bad one is skipped if it came from a folder, and else is an error."""
    description, note = checked_note(description, "description"), checked_note(note)
    embeddings, skipped = reading.select(_check_texts, key=lambda trigger: names.name_for(name or trigger))
    optional = {item.source for item in reading.items if not item.named}

    def add(embedding: Embedding) -> dict[str, int]:
        pending = _pending_version(embedding, name, description)
        try:
            return {pending.name: _Publication(writer, namespace, pending, ChangeStamp.new(note)).run()}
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
    """Refuse triggers or metadata with a lone surrogate, which a file cannot hold because UTF-8 has no form for it."""
    for text in map(str, (*embedding.aliases, *embedding.row_triggers, *chain(*embedding.metadata.items()))):
        if text.encode(errors="replace").decode() != text:
            raise BadValueError(
                f"{embedding.label} has {text!r:.100} in its triggers or metadata, which is not valid Unicode. "
                "Correct it, or leave it out."
            )


def _pending_version(embedding: Embedding, given: str | None, description: str | None) -> PendingVersion:
    """Make the file to publish. Its trigger is `<name>`, and the embedding's own triggers become further ones."""
    name = names.name_for(given or embedding.trigger)
    trigger, own = names.trigger_for(name), (embedding.trigger, *embedding.aliases)
    aliases = list({key_of(text): text for text in own if key_of(text) != trigger}.values())
    metadata = {str(key): str(value) for key, value in embedding.metadata.items()}
    stored = changed(embedding, trigger=trigger, alias=None, more_aliases=tuple(aliases), metadata=metadata)
    data = formats.write(stored)
    facts: VersionFacts = {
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
    return PendingVersion(name, data, facts)


class _Publication:
    """The publishing of one version: the file is uploaded first, and then the record is changed to list it.

    A purge between those steps may remove the file. But that purge also changes the record, so the write of the record
    fails, and the next attempt uploads the file again under the new count of purges.
    """

    def __init__(
        self, writer: RecordWriter, namespace: str | None, pending: PendingVersion, stamp: ChangeStamp
    ) -> None:
        self.writer, self.pending, self.stamp = writer, pending, stamp
        self.address = layout.Address(namespace, pending.name)
        self.store: Store = writer.records.store(namespace)
        self.number = 0
        self.uploaded: set[str] = set()

    def run(self) -> int:
        """Publish, and return the version's number."""
        record = self.writer.update(self.address, self.stamp, self._change)
        if record.purges and len(self.uploaded) > record.has(self.stamp):  # An upload is left over from a lost race.
            with suppress(TILoaderError):  # A publisher need not be allowed to delete. The next purge does it then.
                purging.erase_files(self.store, record)
        return self.number

    def _change(self, record: Record) -> Record | None:
        """Upload the file and return the record with the new version, or return None to ask for another attempt.

        If the newest version already is this embedding, the record is returned as it is, once its file is whole.
        """
        if record.deleted:
            raise BadValueError(
                f"{record.name!r} was deleted, and a new version would bring its old ones back. Restore it first "
                f"(`ti-loader delete --undo {record.name}`), or purge it (`ti-loader purge {record.name}`)."
            )
        digest = self.pending.facts["digest"]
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
        return record.with_version(self.pending.facts, self.stamp)

    def _upload(self, key: str) -> bool:
        if is_there := put(self.store, key, self.pending.data):
            self.uploaded.add(key)
        return is_there

    def _repeats(self, record: Record) -> bool:
        """Tell whether the newest version has these vectors, and does not lack triggers where the source has some."""
        if not record.newest:
            return False
        newest, facts = record.version(record.newest), self.pending.facts
        is_same = newest.vectors_digest == facts["vectors_digest"] and list(map(list, newest.shapes)) == facts["shapes"]
        return is_same and bool(newest.triggers or not facts["triggers"])

    def _has_encoders_of(self, version: Version, data: bytes) -> bool:
        """Tell whether a version is for the same encoders as the new one. Only its file says so, not the record."""
        return embedding_of(version, data).encoders == embedding_of(version, self.pending.data).encoders

    def _newest_file(self, record: Record) -> bytes | None:
        """Return the newest version's file, or None if it is missing or corrupted."""
        with suppress(NotFoundError, CorruptedError):
            return stored_blob(self.store, record, record.newest)
        return None
