"""Reads embeddings from the sources that a caller names: files, folders, S3, the Hub, bytes and tensors."""

import copy
import os
from collections.abc import Iterable, Mapping
from typing import IO, TYPE_CHECKING

from ti_loader import formats
from ti_loader.arrays import ArrayOrTensor, is_array_or_tensor
from ti_loader.embedding import Embedding, Vectors, changed, checked_trigger
from ti_loader.errors import AccessError, BadValueError, NotFoundError
from ti_loader.formats.limits import MAX_FILE
from ti_loader.sources import naming
from ti_loader.sources.selection import Skipped, SourceContents, SourceItem, warn_of_skipped
from ti_loader.storage import Blob, open_blob
from ti_loader.storage.base import MissingOrForbiddenError
from ti_loader.storage.memory import DataBlob, is_data
from ti_loader.threads.parallel import each

if TYPE_CHECKING:
    from boto3 import Session

__all__ = [
    "Skipped",
    "Source",
    "SourceContents",
    "SourceItem",
    "Sources",
    "read_embeddings",
    "read_sources",
    "warn_of_skipped",
]

type Source = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | ArrayOrTensor | Embedding
type Sources = Source | Iterable[Source] | Mapping[str, Source | Iterable[Source] | Vectors]


def read_embeddings(source: Sources, *, boto3_session: "Session | None" = None) -> list[Embedding]:
    """Read the embeddings of a source, with no model. Files of a folder that cannot be read give one warning.

    Args:
        source: `{trigger: source}`, a list of sources, or one. A source is a file, a folder, an `s3://` key or
            prefix, an `hf://` address, a file's bytes, a binary file, a tensor or an `Embedding`.
        boto3_session: The session for S3. By default, boto3's usual settings apply.

    Returns:
        The embeddings, each trigger once.

    Raises:
        TILoaderError: A source that was named is missing, or holds no embedding that can be used.

    Example:
        >>> [(e.trigger, len(e.vectors[0])) for e in read_embeddings("EasyNegative.safetensors")]
        [('EasyNegative', 8)]
    """
    embeddings, skipped = read_sources(source, boto3_session=boto3_session).select(lambda *_: None)
    warn_of_skipped(skipped)
    return embeddings


def read_sources(sources: Sources, *, boto3_session: "Session | None" = None, two_files: bool = True) -> SourceContents:
    """Read everything that the caller named. With `two_files`, look for the second half of an SDXL file."""
    requests = [(trigger, _opened(source, boto3_session)) for trigger, source in _requests(sources)]
    remote = any(isinstance(source, Blob) and source.remote for _, source in requests)
    results = each(lambda request: _read(*request, two_files), requests, label="Reading", threads=remote)
    items: list[SourceItem] = []
    groups: dict[str, list[SourceItem]] = {}
    for (trigger, _), found in zip(requests, results, strict=True):
        (items if trigger is None else groups.setdefault(trigger, [])).extend(found)
    return SourceContents(_with_halves_joined(items) + [_under(name, group) for name, group in groups.items()])


def _opened(source: object, session: "Session | None") -> object:
    """A path, an address, bytes or a binary file as a `Blob`. Any other source stays as it is."""
    if isinstance(source, str | os.PathLike):
        return open_blob(os.fsdecode(source), session)
    return DataBlob(source, MAX_FILE) if is_data(source) else source


def _requests(sources: object) -> list[tuple[str | None, object]]:
    """Each single source, with the trigger that the caller gave it, if any."""
    if isinstance(sources, Mapping):
        if "string_to_param" in sources:
            raise BadValueError("That is the contents of an A1111 file. Pass the file's path instead.")
        requests: list[tuple[str | None, object]] = []
        for name, value in sources.items():
            trigger = checked_trigger(name, str(value) if isinstance(value, str | os.PathLike) else None)
            if trigger != name and trigger in sources:
                raise BadValueError(f"{name!r} clashes with {trigger!r}. Give one of them another name.")
            several = isinstance(value, list | tuple) and value and not is_array_or_tensor(value[0])
            requests += [(trigger, source) for source in (value if several else [value])]
        return requests
    if not isinstance(sources, Iterable) or isinstance(sources, str) or is_array_or_tensor(sources) or is_data(sources):
        return [(None, sources)]
    return [(None, source) for source in sources]


def _read(trigger: str | None, source: object, two_files: bool) -> list[SourceItem]:
    if isinstance(source, Blob):
        try:
            embeddings = _read_file(source, trigger=trigger)
        except NotFoundError as missing:
            return _read_folder(source, missing)
        return [SourceItem(source.location, _with_second_half(source, embeddings) if two_files else embeddings)]
    if isinstance(source, Embedding):
        return [SourceItem(source.source or source.trigger, [source])]
    if trigger is not None and (is_array_or_tensor(source) or isinstance(source, list | tuple | Mapping)):
        return [SourceItem("the tensor", [Embedding(trigger, source)])]
    if is_array_or_tensor(source):
        raise BadValueError("A bare tensor has no trigger. Load it as {'<trigger>': tensor}.")
    raise BadValueError(
        f"A {type(source).__name__} is not a source. Pass a path or URI, bytes, a binary file, a tensor or an "
        "Embedding: alone, in a list, or in a dict by trigger."
    )


def _read_file(blob: Blob, *, named: bool = True, trigger: str | None = None) -> list[Embedding]:
    try:
        return formats.read(blob, named=named, trigger=trigger)
    finally:
        blob.close()


def _with_second_half(blob: Blob, first: list[Embedding]) -> list[Embedding]:
    if not (name := naming.second_file(blob.name)):
        return first
    try:
        return naming.joined(first, _read_file(blob.sibling(name))) or first
    except NotFoundError, MissingOrForbiddenError:
        return first


def _read_folder(folder: Blob, missing: NotFoundError) -> list[SourceItem]:
    def read(blob: Blob) -> SourceItem:
        try:
            return SourceItem(blob.location, _read_file(blob, named=False), named=False)
        except (BadValueError, NotFoundError, AccessError) as error:
            # The error's traceback holds the file's bytes, and a copy has no traceback.
            return SourceItem(blob.location, [], named=False, error=copy.copy(error))

    try:
        blobs = [blob for blob in folder.files() if formats.is_candidate(blob.name)]
    except NotFoundError:
        raise missing from None
    # Of two files with one trigger the first wins: the shallower, and a final file before its checkpoints.
    blobs.sort(key=lambda blob: (blob.location.count("/"), os.path.splitext(blob.location)))
    items = each(read, blobs, label="Reading", threads=folder.remote)
    if not any(item.embeddings or item.error for item in items):
        raise missing
    return [item for item in items if item.embeddings or item.error]


def _with_halves_joined(items: list[SourceItem]) -> list[SourceItem]:
    """Join each pair of files that are the two halves of one SDXL embedding. The second is left empty."""
    by_source = {item.source: item for item in items if "learned_embeds" in item.source}
    for source, first in by_source.items():
        name = os.path.basename(source)
        second = by_source.get(source.removesuffix(name) + (naming.second_file(name) or "\0"))
        if second and first.embeddings:
            # The first file may have been joined with its second half already, so take only its own half.
            half = changed(first.embeddings[0], vectors=first.embeddings[0].arrays[:1], encoders=())
            if whole := naming.joined([half, *first.embeddings[1:]], second.embeddings):
                first.embeddings, second.embeddings = whole, []
    return items


def _under(trigger: str, items: list[SourceItem]) -> SourceItem:
    """What `{trigger: source}` holds, under that trigger. A folder stands for the one embedding in it."""
    source = items[0].source
    if len(items) == 1 and items[0].named:
        return SourceItem(source, naming.renamed(items[0].embeddings, trigger, source))
    embeddings, skipped = SourceContents(_with_halves_joined(items)).select(lambda *_: None, rename=False)
    if not embeddings:
        raise BadValueError(next(iter(skipped.values())))
    warn_of_skipped(skipped)
    return SourceItem(source, naming.renamed(embeddings, trigger, os.path.dirname(source)))
