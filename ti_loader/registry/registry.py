"""Defines `Registry`, whose methods check their arguments and leave the work to the other modules of this package."""

import copy
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import platformdirs

from ti_loader.errors import BadValueError, NotFoundError
from ti_loader.registry import names, purging, surveys, syncing
from ti_loader.registry.decoding import embedding_of
from ti_loader.registry.disk_cache import DiskCache
from ti_loader.registry.layout import Address
from ti_loader.registry.reader import VersionReader, with_version
from ti_loader.registry.record import ChangeStamp, Record, checked_note
from ti_loader.registry.record_cache import RecordCache
from ti_loader.registry.values import Event, PublishReport, SyncReport, Version
from ti_loader.registry.writer import RecordWriter
from ti_loader.storage import open_store
from ti_loader.storage.folder import local_path

if TYPE_CHECKING:
    from boto3 import Session

    from ti_loader.embedding import Embedding
    from ti_loader.sources import SourceContents, Sources


class Registry:
    """A store of embeddings by name and version, which processes share through S3 or a folder.

    Opening one creates nothing: the first publish does. Threads can share one object.

    Args:
        location: `s3://bucket/prefix` or a folder. By default `TI_LOADER_REGISTRY`, or else a folder in the user's data
            directory.
        boto3_session: The session for S3. By default, boto3's usual settings apply.
        refresh_seconds: How long a name's cached record, or the fact that it has none, is used before the store is
            asked again. A new version, a moved alias, a deletion or a purge is seen within this time.
        timeout_seconds: How long a read, or one request of a change, may take before it raises `UnavailableError`.
        patience_seconds: How long a caller waits for the store when an older answer is cached. After that it gets the
            cached answer, with a warning. A program that reads once and ends should pass `math.inf`, as the commands
            do, and so wait for all of `timeout_seconds`.
        cache_dir: The folder in which records and files from S3 are cached. By default it is in the user's cache
            directory.
        cache_bytes: The most bytes that the cache folder may hold.

    Attributes:
        location: The registry's address, or the absolute path of its folder.

    Raises:
        BadValueError: The location is neither a usable path nor an S3 address, or a duration is out of range.

    Example:
        >>> registry = Registry("s3://bucket/embeddings")
        >>> version = registry.publish("cat-toy.pt")
        >>> registry.set_alias("cat-toy", "prod", version)
        >>> registry.get("cat-toy@prod").trigger
        '<cat-toy>'
    """

    _root: "Registry | None" = None  # Both of these stay None in a root. `namespace` sets them on its copy.
    _namespace: str | None = None

    def __init__(
        self,
        location: str | os.PathLike[str] | None = None,
        *,
        boto3_session: "Session | None" = None,
        refresh_seconds: float = 30,
        timeout_seconds: float = 10,
        patience_seconds: float = 1,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: int = 1 << 30,
    ) -> None:
        if location is None:
            location = os.environ.get("TI_LOADER_REGISTRY") or platformdirs.user_data_path("ti_loader") / "registry"
        if not isinstance(location, str | os.PathLike):
            raise BadValueError(f"A {type(location).__name__} is no location. Give a folder or s3://bucket/prefix.")
        times = {"refresh_seconds": refresh_seconds, "patience_seconds": patience_seconds}
        for option, seconds in times.items():
            if not isinstance(seconds, int | float) or not seconds >= 0:
                raise BadValueError(f"{option} is {seconds!r}. Pass 0 or more.")
        if not isinstance(timeout_seconds, int | float) or not 0 < timeout_seconds <= 86400:
            raise BadValueError(f"timeout_seconds is {timeout_seconds!r}. Pass more than 0, and at most a day.")
        store = open_store(os.fspath(location), boto3_session, timeout_seconds)
        folder = local_path(cache_dir or platformdirs.user_cache_path("ti_loader") / "registry")
        cache = DiskCache(folder, cache_bytes, store.identity, store.caller) if store.identity else None
        self.location, self._session = store.location, boto3_session
        self._options: dict[str, object] = {**times, "timeout_seconds": timeout_seconds}
        self._options |= {"cache_dir": cache_dir, "cache_bytes": cache_bytes}
        self._records = RecordCache(store, cache, refresh_seconds, timeout_seconds, patience_seconds)
        self._reader, self._writer = VersionReader(self._records), RecordWriter(self._records)

    def namespace(self, name: str) -> "Registry":
        """Open a namespace, which is a registry under its own prefix for one customer or team.

        A reference to a name that the namespace lacks falls back to this registry, the root. The namespace shares the
        root's client and caches, and opening it costs no request.

        Args:
            name: Lower-case letters, digits, `_`, `-`, `+` and single inner dots.

        Returns:
            The namespace. It need not exist yet.

        Raises:
            BadValueError: The name is not valid, or this is a namespace already.

        Example:
            >>> acme = registry.namespace("acme")
            >>> tenant = pipe.with_textual_inversions(registry=acme)
        """
        if self._root:
            raise BadValueError(f"{self!r} is a namespace, and has none of its own. Call `namespace` on the root.")
        own = copy.copy(self)
        vars(own).update(_root=self, _namespace=names.checked_namespace(name))
        own.location = self._records.store(name).location
        return own

    def __repr__(self) -> str:
        return f"{self._root!r}.namespace({self._namespace!r})" if self._root else f"Registry({self.location!r})"

    def __copy__(self) -> "Registry":
        """Share the session and the caches with the copy. Without this, `copy.copy` would go through pickling."""
        own = object.__new__(type(self))
        vars(own).update(vars(self))
        return own

    def __deepcopy__(self, memo: object) -> "Registry":
        """A registry is a handle on a store, so a copy of a pipeline shares it."""
        return self

    def __getstate__(self) -> dict[str, object]:
        """Pickle only the location and the options, and no vectors or credentials."""
        if self._root:
            return {"root": self._root, "namespace": self._namespace}
        state: dict[str, object] = {"location": self.location, **self._options}
        if self._session is not None:
            from ti_loader.storage.s3_clients import settings_of

            state["boto3_session"] = settings_of(self._session)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "root" in state:
            vars(self).update(vars(state["root"].namespace(state["namespace"])))
            return
        if "boto3_session" in state:
            from ti_loader.storage.s3_clients import session_with

            state["boto3_session"] = session_with(**state["boto3_session"])
        Registry.__init__(self, **state)

    def publish(
        self, source: "Sources", name: str | None = None, *, description: str | None = None, note: str | None = None
    ) -> int | PublishReport:
        """Check an embedding and make it the newest version of a name. If it is that already, nothing changes.

        Args:
            source: Anything that a pipeline can load, such as a path, an address, a file's bytes or an `Embedding`. Its
                own triggers and metadata are kept.
            name: The name to publish under. By default it is the trigger, without its angle brackets and with hyphens
                for spaces.
            description: Text that is kept with the version.
            note: Text for the log. By default, the log shows the description.

        Returns:
            The version's number, counted from 1. For a folder, a prefix or several embeddings, a `PublishReport`, as
                from `publish_all`.

        Raises:
            BadValueError: The source is not an embedding, or the name is not valid or is deleted.
            NotFoundError: The source does not exist.
            UnavailableError: The store cannot be reached. The version may have been published even so: see `log`.

        Example:
            >>> registry.publish("EasyNegative.safetensors", description="For negative prompts")
            1
        """
        reading, report = self._publish(source, name, description, note)
        is_one = len(report.published) == 1 and all(item.named for item in reading.items)
        return next(iter(report.published.values())) if is_one else report

    def publish_all(
        self, sources: "Sources", *, description: str | None = None, note: str | None = None
    ) -> PublishReport:
        """Publish every embedding of the sources, each under its own name. All are read and checked first.

        Args:
            sources: Anything that a pipeline can load, such as a folder.
            description: Text that is kept with each new version.
            note: Text for the log. By default, the log shows the description.

        Returns:
            The version of each name, and the files of folders that were skipped, with the reasons.

        Raises:
            BadValueError: A source that was named directly is not an embedding, or its name is deleted.
            NotFoundError: A source does not exist.
            UnavailableError: The store cannot be reached. Some versions may have been published even so.

        Example:
            >>> registry.publish_all("downloads").published
            {'amber': 1, 'hoop': 1}
        """
        return self._publish(sources, None, description, note)[1]

    def _publish(
        self, source: "Sources", name: str | None, description: str | None, note: str | None
    ) -> tuple["SourceContents", PublishReport]:
        from ti_loader.registry import publishing

        reading = publishing.read(source, name, self._session)
        report = publishing.publish(self._writer, self._namespace, reading, name, description, note)
        for published in report.published:
            self._reader.suggestions.add(self._namespace, published)
        return reading, report

    def resolve(self, reference: str) -> Version:
        """Find the version that a reference stands for now.

        Args:
            reference: `name` for the newest version, `name@3` or `name@prod`.

        Returns:
            What the registry knows of that version. Its vectors are not fetched.

        Raises:
            BadValueError: The reference is not valid.
            NotFoundError: There is no such name, version or alias, or the name is deleted.
            UnavailableError: The store cannot be reached, and no answer is cached.

        Example:
            >>> registry.resolve("cat-toy@prod").version
            2
        """
        return self._reader.resolve(self._namespace, names.parse(reference), self._records.deadline())

    def download(self, version: Version) -> bytes:
        """Fetch a version's file.

        Args:
            version: A version from `resolve` or `history`.

        Returns:
            The bytes of a safetensors file, checked against the version's digest.

        Raises:
            NotFoundError: The version has been purged, or belongs to another namespace.
            TILoaderError: The stored file is corrupted, or cannot be reached.

        Example:
            >>> data = registry.download(registry.resolve("cat-toy@1"))
        """
        if version.namespace not in (None, self._namespace):
            raise NotFoundError(f"{version.reference} is in another namespace. Ask the registry that resolved it.")
        return self._reader.download(version, self._records.deadline())

    def fetch(self, version: Version) -> "Embedding":
        """Fetch a version's embedding.

        Args:
            version: A version from `resolve` or `history`.

        Returns:
            The embedding. Its trigger is `<name>`, and its source's own triggers fire beside that.

        Raises:
            NotFoundError: The version has been purged, or belongs to another namespace.
            TILoaderError: The stored file is corrupted, or cannot be reached.

        Example:
            >>> [registry.fetch(version).shapes[0][0] for version in registry.history("cat-toy")]
            [1, 2]
        """
        return embedding_of(version, self.download(version))

    def get(self, reference: str) -> "Embedding":
        """Resolve a reference and fetch its embedding.

        Args:
            reference: `name` for the newest version, `name@3` or `name@prod`.

        Returns:
            The embedding. Its trigger is `<name>`, and its source's own triggers fire beside that.

        Raises:
            BadValueError: The reference is not valid.
            NotFoundError: There is no such name, version or alias, or the name is deleted.
            UnavailableError: The store cannot be reached, and the embedding is not cached.

        Example:
            >>> report = pipe.load_textual_inversion_embeddings(registry.get("cat-toy@prod"))
        """
        parsed, until = names.parse(reference), self._records.deadline()
        found = with_version(
            lambda: self._reader.resolve(self._namespace, parsed, until),
            lambda version: self._reader.download(version, until),
        )
        return embedding_of(*found)

    def _record(self, name: str) -> Record:
        return self._reader.record(Address(self._namespace, names.checked_name(name)))

    def history(self, name: str) -> list[Version]:
        """List a name's versions, even if the name is deleted.

        Args:
            name: A name of this root or namespace.

        Returns:
            Every version that is not purged, oldest first.

        Raises:
            NotFoundError: There is no such name.

        Example:
            >>> [version.aliases for version in registry.history("cat-toy")]
            [(), ('prod',)]
        """
        record = self._record(name)
        return list(map(record.version, record.numbers()))

    def log(self, name: str) -> list[Event]:
        """List all that has happened to a name.

        Args:
            name: A name of this root or namespace.

        Returns:
            Each publish, alias move, delete, restore and purge, oldest first.

        Raises:
            NotFoundError: There is no such name.

        Example:
            This finds the version that `prod` pointed at before a given day. An event from format 1 may have no time.

            >>> [e.version for e in registry.log("cat-toy") if e.alias == "prod" and (e.time or "") < "2099-03-04"][-1]
            2
        """
        return self._record(name).events()

    def _change(self, name: str, note: str | None, change: Callable[[Record, ChangeStamp], Record]) -> None:
        stamp = ChangeStamp.new(note)
        self._writer.update(self._record(name).address, stamp, lambda record: change(record, stamp))

    def set_alias(self, name: str, alias: str, version: int, *, note: str | None = None) -> None:
        """Point an alias at a version. To roll back, point it at an older version.

        Args:
            name: A name of this root or namespace.
            alias: The alias, such as `prod`. It cannot be a number or `latest`.
            version: The version's number.
            note: Text for the log.

        Raises:
            BadValueError: The alias is not valid, or `version` is not an integer.
            NotFoundError: There is no such name or version, or the name is deleted.

        Example:
            >>> registry.set_alias("cat-toy", "prod", 1, note="Version 2 draws six legs")
        """
        alias = names.checked_alias(alias)
        if type(version) is not int:
            raise BadValueError(f"An alias points at a version number, not at {version!r}. See `history`.")
        self._change(name, note, lambda record, stamp: record.with_alias(alias, version, stamp))

    def delete(self, name: str, *, note: str | None = None) -> None:
        """Hide a name. Its versions stay, and it takes no new one until it is restored or purged.

        Args:
            name: A name of this root or namespace.
            note: Text for the log.

        Raises:
            NotFoundError: There is no such name.

        Example:
            >>> registry.delete("cat-toy")
            >>> registry.names(), registry.names(deleted=True)
            ([], ['cat-toy'])
        """
        self._change(name, note, lambda record, stamp: record.with_deleted(True, stamp))

    def restore(self, name: str, *, note: str | None = None) -> None:
        """Bring back a deleted name, with its versions and aliases.

        Args:
            name: A name of this root or namespace.
            note: Text for the log.

        Raises:
            NotFoundError: There is no such name.

        Example:
            >>> registry.delete("cat-toy")
            >>> registry.restore("cat-toy")
        """
        self._change(name, note, lambda record, stamp: record.with_deleted(False, stamp))

    def purge(self, reference: str, *, note: str | None = None) -> list[int]:
        """Erase a version or a whole name for good, from the store and from this process's caches.

        The vectors, descriptions, origins, metadata, aliases and notes are erased. The name, its version numbers and
        the times of its changes are kept. A purge that failed or was killed can be run again.

        Args:
            reference: `name@3` for one version, or `name` for all.
            note: Text for the log. Later purges do not erase it.

        Returns:
            The versions that this call erased.

        Raises:
            BadValueError: The reference has an alias, which could move before the purge is repeated.
            NotFoundError: There is no such name or version.
            TILoaderError: Object Lock or a policy prevents some of the erasure. The message says what remains.

        Example:
            >>> registry.purge("cat-toy@1")
            [1]
        """
        name, number = names.purge_target(reference)
        address = Address(self._namespace, name)
        if not self._records.current(address).record and (number or not purging.has_files(self._records, address)):
            raise self._reader.unknown(address, [self._namespace], may_list=True)
        return purging.purge(self._writer, self._namespace, [name], number, checked_note(note))[name]

    def purge_all(self, *, note: str | None = None) -> dict[str, list[int]]:
        """Purge every name of this namespace.

        Args:
            note: Text for each name's log. Later purges do not erase it.

        Returns:
            The versions that this call erased, by name.

        Raises:
            BadValueError: This is the root, and not a namespace.
            NotFoundError: There is no registry at this location.

        Example:
            >>> version = registry.namespace("acme").publish("cat-toy.pt", "logo")
            >>> registry.namespace("acme").purge_all()
            {'logo': [1]}
        """
        if self._namespace is None:
            raise BadValueError("Only a namespace can be purged whole. Name one, or purge the root's names one by one.")
        if not (every := purging.every_name(self._records.store(self._namespace))):
            surveys.require_registry(self._records, self._namespace)
        purged = purging.purge(self._writer, self._namespace, every, None, checked_note(note))
        return {name: numbers for name, numbers in purged.items() if numbers}

    def sync(self, folder: str | os.PathLike[str], alias: str | None = None, *, force: bool = False) -> SyncReport:
        """Mirror the names of this root or namespace into a folder that A1111 or ComfyUI reads.

        It fetches only what changed, and removes only files that it wrote.

        Args:
            folder: Each name becomes `NAME.safetensors` in it, with the capitals that it was published with.
            alias: Mirror this alias, and leave out the names that lack it. By default, the newest versions.
            force: Replace a file that no sync wrote, and take over those that were mirrored before the registry
                moved. Otherwise such a name is skipped, with a warning.

        Returns:
            The names that were written, removed and left as they were, and why others were skipped.

        Raises:
            BadValueError: The folder is not a usable local path, or the alias is not valid.
            NotFoundError: There is no registry at this location.
            UnavailableError: The store cannot be reached, or another sync holds the folder.

        Example:
            >>> registry.sync("ComfyUI/models/embeddings", "prod").written
            ['cat-toy']
        """
        alias = None if alias in (None, names.LATEST) else names.checked_alias(alias)
        return syncing.sync(self._records, self._namespace, local_path(folder), alias, force=force)

    def verify(self) -> dict[str, str]:
        """Read every record and file of this root or namespace from the store itself.

        Returns:
            A description of each problem, by `name` or `name@version`. It is empty if nothing is damaged.

        Raises:
            NotFoundError: There is no registry at this location.

        Example:
            >>> registry.verify()
            {}
        """
        return surveys.verify(self._reader, self._namespace)

    def names(self, *, deleted: bool = False) -> list[str]:
        """List the names in this root or namespace. A namespace's list leaves out those of the root.

        Args:
            deleted: List the deleted names instead, which `restore` can bring back.

        Returns:
            The names, sorted.

        Example:
            >>> registry.names()
            ['cat-toy']
        """
        return surveys.names(self._reader, self._namespace, deleted=deleted)


def reader_of(registry: Registry) -> tuple[VersionReader, str | None]:
    """Return a registry's reader and its namespace, for the parts of ti_loader that resolve references themselves."""
    return registry._reader, registry._namespace  # noqa: SLF001
