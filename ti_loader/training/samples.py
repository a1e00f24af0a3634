"""Finding pictures and their captions: in a folder or S3 prefix, and in WebDataset shards."""

import io
import os
import posixpath
import tarfile
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from braceexpand import braceexpand
from webdataset.tariterators import group_by_keys, tar_file_expander

from ti_loader.errors import AccessError, BadValueError, NotFoundError
from ti_loader.storage import Blob, open_blob
from ti_loader.storage.base import is_hidden
from ti_loader.training import captions, pictures
from ti_loader.training.files import Files, contents

if TYPE_CHECKING:
    from boto3 import Session

MAX_SHARD_BYTES = 4 << 30  # Of all shards together: their pictures stay in memory, still compressed.
_SHARDS = (".tar", ".tar.gz", ".tgz")


@dataclass
class Sample:
    """A picture with its captions. `source` is its bytes if it came from a shard, or else what opens its `name`."""

    name: str
    source: Files | bytes
    captions: list[str] = field(default_factory=list)

    def read(self) -> bytes:
        if isinstance(self.source, bytes):
            return self.source
        return contents(self.source.open(self.name), pictures.MAX_BYTES)

    def read_if_small(self, most: int) -> bytes | None:
        """Its bytes, or None if there are more than `most`. Then no more than their first piece is fetched."""
        if isinstance(self.source, bytes):
            return self.source if len(self.source) <= most else None
        blob = self.source.open(self.name)
        return contents(blob, most) if blob.size <= most else None


@contextmanager
def noted(problems: list[str]) -> Iterator[None]:
    """Go on past a bad file, so that all are reported at once."""
    try:
        yield
    except (BadValueError, NotFoundError, AccessError) as error:
        problems.append(str(error))


def find(data: str, session: "Session | None", problems: list[str]) -> list[Sample]:
    """The samples at a location, in a fixed order. What cannot be read is added to `problems`."""
    if data.lower().endswith(_SHARDS):
        blobs = [open_blob(location, session) for location in braceexpand(data, escape=False)]
    else:
        blobs = sorted(open_blob(data, session).files(), key=lambda blob: blob.location)
    samples, room = _from_files(blobs, Files(session), problems), MAX_SHARD_BYTES
    for blob in blobs:
        if blob.name.lower().endswith(_SHARDS):
            with noted(problems):
                samples += _from_shard(contents(blob, room), blob.location, problems)
                room -= blob.size
    return samples


def _key(path: str) -> str:
    """A path as it compares, however the system that wrote it spells accents and separators."""
    return posixpath.normpath(unicodedata.normalize("NFC", path.replace("\\", "/")))


def _from_files(blobs: list[Blob], files: Files, problems: list[str]) -> list[Sample]:
    samples = {
        _key(blob.location): Sample(blob.location, files)
        for blob in blobs
        if blob.name.lower().endswith(pictures.SUFFIXES)
    }
    texts = {_key(blob.location)[: -len(".txt")]: blob for blob in blobs if blob.name.lower().endswith(".txt")}
    for key, sample in samples.items():
        if text := texts.get(os.path.splitext(key)[0]) or texts.get(key):
            with noted(problems):
                sample.captions += captions.from_file(contents(text, captions.MAX_BYTES), text.location)
    for table in (blob for blob in blobs if blob.name.lower() in captions.METADATA):
        with noted(problems):
            for name, found in captions.from_table(contents(table, captions.MAX_BYTES), table.location):
                if listed := samples.get(_key(table.location.removesuffix(table.name) + name)):
                    listed.captions += found
                else:
                    problems.append(f"{table.location} names {name!r}, and there is no such picture. Mend the row.")
    return list(samples.values())


def _from_shard(data: bytes, location: str, problems: list[str]) -> list[Sample]:
    def is_wanted(name: str) -> bool:
        return not any(is_hidden(part) for part in posixpath.normpath(name).split("/"))

    try:
        members = tar_file_expander([{"url": location, "stream": io.BytesIO(data)}], select_files=is_wanted)
        # A tar of a folder does not keep a picture and its caption together, as the library expects.
        groups = list(group_by_keys(sorted(filter(None, members), key=lambda member: member["fname"])))
    except (tarfile.TarError, ValueError, EOFError, OSError) as error:
        raise BadValueError(f"{location} is not a whole tar file ({error.args[0]!s:.80}). Write it again.") from error
    samples = []
    for group in groups:
        for suffix in (suffix for suffix in group if f".{suffix}".endswith(pictures.SUFFIXES)):
            stem = suffix[: suffix.rfind(".") + 1]  # The library cuts a file's name at its first dot.
            path = f"{location}: {group['__key__']}."
            samples.append(sample := Sample(path + suffix, group[suffix]))
            for kind, read in ((f"{stem}txt", captions.from_file), (f"{stem}json", captions.from_json)):
                if kind in group and not sample.captions:
                    with noted(problems):
                        sample.captions = read(group[kind], path + kind)
    return samples
