"""Finds the pictures to train on, and their captions, in a folder, an S3 prefix or WebDataset shards (tar files)."""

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
from ti_loader.training.checkpoint import FILE as STATE_FILE
from ti_loader.training.opener import FileOpener, contents

if TYPE_CHECKING:
    from boto3 import Session

MAX_SHARD_BYTES = 4 << 30  # The limit for all shards together, because their pictures' files stay in memory.
_SHARDS = (".tar", ".tar.gz", ".tgz")


@dataclass
class CaptionedPicture:
    """A picture's file with its captions.

    Attributes:
        name: Its location, or for a picture in a shard, the shard's location and its name there.
        source: The file's bytes if it came from a shard, and otherwise the opener that reads `name`.
        captions: The alternatives, of which training draws one each time.
    """

    name: str
    source: FileOpener | bytes
    captions: list[str] = field(default_factory=list)

    def read(self) -> bytes:
        if isinstance(self.source, bytes):
            return self.source
        return contents(self.source.open(self.name), pictures.MAX_BYTES)

    def read_if_small(self, most: int) -> bytes | None:
        """The file's bytes, or None if it has more than `most`. Of such a file, only the first piece is fetched."""
        if isinstance(self.source, bytes):
            return self.source if len(self.source) <= most else None
        blob = self.source.open(self.name)
        return contents(blob, most) if blob.size <= most else None


@contextmanager
def errors_added_to(problems: list[str]) -> Iterator[None]:
    """Add a bad file's error to `problems` instead of raising it, so that all are reported at once."""
    try:
        yield
    except (BadValueError, NotFoundError, AccessError) as error:
        problems.append(str(error))


def find(data: str, session: "Session | None", problems: list[str]) -> list[CaptionedPicture]:
    """The pictures at a location, in a fixed order. What cannot be read is added to `problems`."""
    if data.lower().endswith(_SHARDS):
        blobs = [open_blob(location, session) for location in braceexpand(data, escape=False)]
    elif data.lower().endswith(pictures.SUFFIXES) and os.path.isfile(os.path.expanduser(data)):
        raise BadValueError(f"{data} is one picture. Give its folder.")
    else:
        blobs = _outside_runs(sorted(open_blob(data, session).files(), key=lambda blob: blob.location))
    found, room = _from_files(blobs, FileOpener(session), problems), MAX_SHARD_BYTES
    for blob in blobs:
        if blob.name.lower().endswith(_SHARDS):
            with errors_added_to(problems):
                found += _from_shard(contents(blob, room), blob.location, problems)
                room -= blob.size
    return found


def _outside_runs(blobs: list[Blob]) -> list[Blob]:
    """Leave out the files in any run's folder, so that its sample pictures and its plot are not trained on."""
    states = (blob.location for blob in blobs if _key(blob.location).endswith(f"-run/{STATE_FILE}"))
    runs = tuple(location.removesuffix(STATE_FILE) for location in states)
    return [blob for blob in blobs if not blob.location.startswith(runs)]


def _key(path: str) -> str:
    """A form of the path for comparing, which is the same however a system spells accents and separators."""
    return posixpath.normpath(unicodedata.normalize("NFC", path.replace("\\", "/")))


def _from_files(blobs: list[Blob], opener: FileOpener, problems: list[str]) -> list[CaptionedPicture]:
    """The pictures among loose files, with the captions from text files beside them and from metadata tables."""
    found = {
        _key(blob.location): CaptionedPicture(blob.location, opener)
        for blob in blobs
        if blob.name.lower().endswith(pictures.SUFFIXES)
    }
    texts = {_key(blob.location)[: -len(".txt")]: blob for blob in blobs if blob.name.lower().endswith(".txt")}
    for key, picture in found.items():
        if text := texts.get(os.path.splitext(key)[0]) or texts.get(key):
            with errors_added_to(problems):
                picture.captions += captions.from_file(contents(text, captions.MAX_BYTES), text.location)
    for table in (blob for blob in blobs if blob.name.lower() in captions.METADATA):
        with errors_added_to(problems):
            for name, row_captions in captions.from_table(contents(table, captions.MAX_BYTES), table.location):
                if listed := found.get(_key(table.location.removesuffix(table.name) + name)):
                    listed.captions += row_captions
                else:
                    problems.append(f"{table.location} names {name!r}, and there is no such picture. Mend the row.")
    return list(found.values())


def _from_shard(data: bytes, location: str, problems: list[str]) -> list[CaptionedPicture]:
    """The pictures in one shard, each with the captions from the `.txt` or else the `.json` file of its name."""

    def is_wanted(name: str) -> bool:
        return not any(is_hidden(part) for part in posixpath.normpath(name).split("/"))

    try:
        members = tar_file_expander([{"url": location, "stream": io.BytesIO(data)}], select_files=is_wanted)
        # A tar of a folder does not keep a picture and its caption together, as webdataset expects.
        groups = list(group_by_keys(sorted(filter(None, members), key=lambda member: member["fname"])))
    except (tarfile.TarError, ValueError, EOFError, OSError) as error:
        raise BadValueError(f"{location} is not a whole tar file ({error.args[0]!s:.80}). Write it again.") from error
    found = []
    for group in groups:
        for suffix in (suffix for suffix in group if f".{suffix}".endswith(pictures.SUFFIXES)):
            stem = suffix[: suffix.rfind(".") + 1]  # webdataset cuts a file's name at its first dot.
            path = f"{location}: {group['__key__']}."
            found.append(picture := CaptionedPicture(path + suffix, group[suffix]))
            for kind, read in ((f"{stem}txt", captions.from_file), (f"{stem}json", captions.from_json)):
                if kind in group and not picture.captions:
                    with errors_added_to(problems):
                        picture.captions = read(group[kind], path + kind)
    return found
