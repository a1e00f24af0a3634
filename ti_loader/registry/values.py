"""Defines the values that a registry's methods return."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Version:
    """One published version of a name, as `Registry.resolve` and `Registry.history` describe it.

    It holds no vectors: pass it to `Registry.fetch` for those. In the registry, only its aliases ever change.

    Attributes:
        name: The name, in lower case.
        version: Its number, counted from 1. A number is never given twice.
        digest: The SHA-256 of the stored safetensors file.
        vectors_digest: The embedding's `Embedding.digest`, which depends only on the vectors.
        size: The size of the stored file, in bytes.
        shapes: For each text encoder, the number of vectors and their width.
        time: When it was published, in UTC, as ISO 8601.
        origin: The path or address that it was read from, if it has one.
        description: The description that it was published with, if any.
        aliases: The aliases that pointed at it when it was looked up.
        triggers: The source's own triggers. They fire beside `<name>` once the embedding is loaded.
        metadata: What the source says of its training, such as the base model and the steps.
        namespace: The namespace that holds it, or None for the root.
        location: The location of that namespace or root.

    Example:
        >>> version = registry.resolve("cat-toy@prod")
        >>> version.name, version.version, version.aliases
        ('cat-toy', 2, ('prod',))
    """

    name: str
    version: int
    digest: str
    vectors_digest: str
    size: int
    shapes: tuple[tuple[int, ...], ...]
    time: str
    origin: str | None
    description: str | None
    aliases: tuple[str, ...] = ()
    triggers: tuple[str, ...] = ()
    metadata: Mapping[str, str] = field(default_factory=dict, hash=False)
    namespace: str | None = None
    location: str = field(default="", compare=False)

    @property
    def reference(self) -> str:
        """The reference that selects this version by its number, such as `cat-toy@2`."""
        return f"{self.name}@{self.version}"


@dataclass(frozen=True)
class Event:
    """One change in the log of a name, as `Registry.log` returns it.

    Attributes:
        time: When it happened, in UTC, as ISO 8601. It is None for an alias or a deletion that was made in format 1,
            which kept no times for those.
        action: `"publish"`, `"alias"`, `"delete"`, `"restore"` or `"purge"`.
        version: The version that was published, pointed at or purged, or None if the whole name is meant.
        alias: The alias that was set, if the action is `"alias"`.
        note: The caller's note. A publish that has none shows its description.

    Example:
        >>> [(event.action, event.version, event.alias) for event in registry.log("cat-toy")]
        [('publish', 1, None), ('publish', 2, None), ('alias', 2, 'prod')]
    """

    time: str | None
    action: str
    version: int | None = None
    alias: str | None = None
    note: str | None = None


@dataclass(frozen=True)
class PublishReport:
    """The result of publishing a folder or several embeddings.

    Attributes:
        published: For each name, the version that holds its embedding, whether that is new or was there already.
        skipped: For each file of a folder that was left out, the reason.

    Example:
        >>> report = registry.publish_all("downloads")
        >>> report.published, len(report.skipped)
        ({'amber': 1, 'hoop': 1}, 0)
    """

    published: dict[str, int]
    skipped: dict[str, str]


@dataclass(frozen=True)
class SyncReport:
    """What `Registry.sync` did to a folder. The names in each field are sorted.

    Attributes:
        written: The names whose file was added or replaced.
        removed: The names whose file was removed, because they were deleted or purged or lack the alias.
        unchanged: The names whose file was already right.
        skipped: For each name that could not be mirrored, the reason.

    Example:
        >>> registry.sync("mirror")
        SyncReport(written=['cat-toy'], removed=[], unchanged=[], skipped={})
        >>> registry.sync("mirror").unchanged
        ['cat-toy']
    """

    written: list[str]
    removed: list[str]
    unchanged: list[str]
    skipped: dict[str, str]
