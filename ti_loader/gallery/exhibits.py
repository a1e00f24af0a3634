"""What a gallery shows: the embeddings of files or of a registry, with the previews and texts that lie beside them."""

import os
import posixpath
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import ftfy

from ti_loader.embedding import Embedding
from ti_loader.errors import AccessError, BadValueError, NotFoundError, TILoaderError, UnavailableError
from ti_loader.formats.refusals import RefusalKind
from ti_loader.gallery.page import Problem
from ti_loader.gallery.pictures import shelves_of
from ti_loader.registry import Registry, Version
from ti_loader.sources import Skipped, SourceItem, read_sources
from ti_loader.sources.paths import identity_of, path_below
from ti_loader.storage import Blob, open_blob
from ti_loader.threads.parallel import each

# What follows a file's stem in the names of its side files, in the order in which they are tried.
_PREVIEWS = [
    f"{kind}.{suffix}" for kind in (".preview", "") for suffix in ("png", "jpg", "jpeg", "webp", "avif", "gif")
]
_DESCRIPTIONS = [".description.txt", ".txt"]
_MAX_DESCRIPTION = 4000  # Characters.
_MAX_DESCRIPTION_FILE = 1 << 20  # Bytes. A larger text file is something other than a description.


@dataclass(frozen=True)
class Exhibit:
    """An embedding with all that its card shows, such as its description and its preview.

    Attributes:
        name: Its file, with only as many folders as are needed to tell it from the others; or its reference.
        shelf: For a registry's version, the folder of its pictures.
    """

    name: str
    embedding: Embedding
    title: str
    trigger: str
    folder: str
    description: str = ""
    badges: Sequence[str] = ()
    details: Mapping[str, str] = field(default_factory=dict)
    preview: Blob | None = None
    shelf: str | None = None


def from_sources(sources: Sequence[str]) -> tuple[list[Exhibit], list[Problem]]:
    """Every embedding of the sources, clashing triggers included, and the files that cannot be read.

    Raises:
        TILoaderError: A source is missing or cannot be reached.
    """
    exhibits: list[Exhibit] = []
    problems: list[Problem] = []
    seen = set()
    for source, tail in zip(sources, _tails(sources), strict=True):
        root = open_blob(source)
        try:
            items = read_sources(source).items
        except BadValueError as error:
            items = [SourceItem(root.location, [], error=error)]
        prefix = "".join(f"{part}/" for part in (tail[:-1] if len(sources) == 1 or items[0].named else tail))
        names = {}
        for item in items:
            if (identity := identity_of(item.source)) not in seen:
                seen.add(identity)
                names[prefix + path_below(source, item)] = item
        problems += [problem_of(name, item.source, item.error) for name, item in names.items() if item.error]
        exhibits += _with_side_files(root, {name: item for name, item in names.items() if item.embeddings})
    return sorted(exhibits, key=lambda exhibit: (exhibit.folder.casefold(), exhibit.title.casefold())), problems


def name_of(source: str) -> str:
    """The last part of a path or an address."""
    return _parts_of(source)[-1]


def _parts_of(source: str) -> tuple[str, ...]:
    return tuple(source.rstrip("/").split("/") if "://" in source else os.path.abspath(source).split(os.sep))


def _tails(sources: Sequence[str]) -> list[tuple[str, ...]]:
    """The fewest last parts of each source that tell it from the others. Many folders are called `embeddings`."""
    paths = list(map(_parts_of, sources))
    counts = Counter(path[start:] for path in set(paths) for start in range(len(path)))
    return [
        next((path[start:] for start in reversed(range(len(path))) if counts[path[start:]] == 1), path)
        for path in paths
    ]


def problem_of(name: str, location: str, error: Exception) -> Problem:
    """A page may be published, so the file's short name takes the place of its location."""
    (skipped := Skipped()).add(name, error)
    return Problem(name, skipped.kind_of(name), str(error).replace(location, name))


def _with_side_files(root: Blob, items: Mapping[str, SourceItem]) -> list[Exhibit]:
    is_folder = any(not item.named for item in items.values())
    stems = {os.path.splitext(item.source)[0] for item in items.values()}
    listing = defaultdict(list)
    for blob in root.files() if is_folder else ():
        listing[blob.location.lower()].append(blob)

    def beside(item: SourceItem, endings: Sequence[str]) -> Blob | None:
        if is_folder:  # Case plays no part, unless it tells two embeddings apart.
            stem = os.path.splitext(item.source)[0]
            near = ((b, b.location[: -len(end)]) for end in endings for b in listing.get((stem + end).lower(), ()))
            return next((blob for blob, own in near if own == stem or own not in stems), None)
        for ending in endings:
            with suppress(NotFoundError, AccessError):
                (blob := root.sibling(os.path.splitext(root.name)[0] + ending)).fetch(0, 1)
                return blob
        return None

    def exhibits_of(name: str) -> list[Exhibit]:
        item = items[name]
        preview, description = beside(item, _PREVIEWS), _text_of(beside(item, _DESCRIPTIONS))
        return [
            Exhibit(
                name,
                embedding,
                title=embedding.trigger.strip("<>") or embedding.trigger,
                trigger=embedding.trigger,
                folder=posixpath.dirname(name),
                description=description or embedding.metadata.get("modelspec.description", ""),
                details={"Layout": embedding.layout or ""},
                preview=preview,
            )
            for embedding in item.embeddings
        ]

    return [exhibit for found in each(exhibits_of, list(items), threads=root.remote) for exhibit in found]


def _text_of(blob: Blob | None) -> str:
    """The text of a description file, cut to the length that a card shows."""
    try:
        data, size = blob.fetch(0, _MAX_DESCRIPTION_FILE) if blob else (b"", 0)
    except NotFoundError, AccessError:
        return ""
    if size > _MAX_DESCRIPTION_FILE:
        return ""
    text = "\n".join(ftfy.guess_bytes(data)[0].lstrip("\ufeff").splitlines()).strip()
    return text if len(text) <= _MAX_DESCRIPTION else text[:_MAX_DESCRIPTION] + "…"


def from_registry(registry: Registry) -> tuple[list[Exhibit], list[Problem]]:
    """Every version of every name, the newest first, and those that are damaged."""

    def versions_of(name: str) -> list[Exhibit | Problem]:
        try:
            history = registry.history(name)
        except TILoaderError as error:
            return [_damage(registry, name, error)]
        return [_exhibit_of(registry, version, is_latest=version is history[-1]) for version in reversed(history)]

    found = [one for some in each(versions_of, registry.names(), label="Reading") for one in some]
    return [one for one in found if isinstance(one, Exhibit)], [one for one in found if isinstance(one, Problem)]


def _damage(registry: Registry, name: str, error: TILoaderError) -> Problem:
    if isinstance(error, UnavailableError):  # An outage says nothing of a version, and must not replace a good page.
        raise error
    return Problem(name, RefusalKind.UNREADABLE.value, str(error).replace(registry.location, "the registry"))


def _exhibit_of(registry: Registry, version: Version, *, is_latest: bool) -> Exhibit | Problem:
    try:
        embedding = registry.fetch(version)
    except TILoaderError as error:
        return _damage(registry, version.reference, error)
    return Exhibit(
        version.reference,
        embedding,
        title=version.reference,
        trigger=f"<{version.reference}>",
        folder="registry",
        description=version.description or "",
        badges=["latest"] * is_latest + list(version.aliases),
        details={"Published": version.time},
        shelf=f"{shelves_of(registry.location)}/{embedding.digest[:16]}",
    )
