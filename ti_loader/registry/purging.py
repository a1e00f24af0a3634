"""Erasure, in two steps that can each be repeated.

First the record is swapped for one without the purged versions, and with a higher count of purges. From then on nothing
serves them, and no publisher can add a file under an earlier count. So second, every file of an earlier count that the
record does not name is removed, and so is every earlier state of the record.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress

from ti_loader.errors import AccessError, NotFoundError, TILoaderError, UnavailableError
from ti_loader.registry import layout
from ti_loader.registry.record import Record, Stamp
from ti_loader.registry.records import Records
from ti_loader.registry.writer import Writer
from ti_loader.storage.base import Copy, Store
from ti_loader.threads.parallel import each

MAX_SHOWN = 10
Remains = dict[str, TILoaderError]  # For each thing that is still stored, why.


def has_files(records: Records, address: layout.Address) -> bool:
    """A first publish that was killed leaves a file, or a part of one, and no record."""
    (store := records.store(address.namespace)).tidy()
    return bool(store.copies(layout.blob_folder(address.name)))


def every_name(store: Store) -> list[str]:
    with_files = (layout.name_of_blob(copy.key) for copy in store.copies(layout.BLOBS))
    return sorted({*layout.listed(store, layout.RECORDS), *filter(None, with_files)})


def purge(
    writer: Writer, namespace: str | None, names: Sequence[str], number: int | None, note: str | None
) -> dict[str, list[int]]:
    """Purge one version of each name, or with None all of them. Returns the versions that were there."""
    store, purged = writer.records.store(namespace), {name: list[int]() for name in names}

    def purge_one(name: str) -> Remains:
        def change(record: Record) -> Record:
            purged[name] = [own for own in record.numbers() if number in (None, own)]
            return record.without(number, stamp, stored_purges)

        stamp = Stamp.new(note)
        try:
            stored_purges = _highest_count(store, name)
            record = writer.update(layout.Address(namespace, name), stamp, change)
        except (NotFoundError, UnavailableError):
            raise
        except TILoaderError as error:  # One damaged or protected name must not shield the others.
            return {f"all of {name!r}, which is still served": error}
        return erase_files(store, record) | _erase(store, layout.record_key(name), lambda copy: not copy.is_current)

    try:
        results = each(purge_one, names, label="Purging")
        store.tidy()
    except UnavailableError as error:
        raise UnavailableError(f"The purge is not complete, and must be run again. {error}") from error
    finally:
        writer.records.purged([layout.Address(namespace, name) for name in names])
    if remains := {what: why for result in results for what, why in result.items()}:
        raise _unfinished(remains)
    return purged


def _highest_count(store: Store, name: str) -> int:
    """A record that was restored from a backup, or removed by hand, has a lower count than its name's later files."""
    with suppress(AccessError):  # The versions must still stop being served. `erase_files` reports the refusal.
        counts = [layout.purges_of_blob(copy.key) for copy in store.copies(layout.blob_folder(name))]
        return max(filter(None, counts), default=0)
    return 0


def erase_files(store: Store, record: Record) -> Remains:
    """Remove the files that the record does not name, and that no later record can."""
    named, remains = set(map(record.blob_key, record.numbers())), Remains()

    def goes(copy: Copy) -> bool:
        purges = layout.purges_of_blob(copy.key)
        return purges is not None and purges < record.purges and copy.key not in named

    for key in record.purged_keys_of_format_1() - named:
        remains |= _erase(store, key, lambda _: True)
    return remains | _erase(store, layout.blob_folder(record.name), goes)


def _erase(store: Store, key: str, goes: Callable[[Copy], bool]) -> Remains:
    """An outage is raised, since the rest would only wait for it too."""

    def erase(copy: Copy) -> Remains:
        try:
            store.erase(copy)
        except UnavailableError:
            raise
        except TILoaderError as error:
            return {
                f"{store.location}/{copy.key}" + (f" (version {copy.version_id})" if copy.version_id else ""): error
            }
        return {}

    try:
        copies = list(filter(goes, store.copies(key)))
    except AccessError as error:
        return {f"whatever is under {store.location}/{key}": error}
    return {what: why for result in each(erase, copies) for what, why in result.items()}


def _unfinished(remains: Remains) -> TILoaderError:
    lines = [*remains][:MAX_SHOWN] + [f"and {len(remains) - MAX_SHOWN:,} more"] * (len(remains) > MAX_SHOWN)
    cause = next(iter(remains.values()))
    kind = AccessError if isinstance(cause, AccessError) else TILoaderError
    return kind("\n  ".join(["The purge is not complete. These remain:", *lines]) + f"\n{cause} Then purge again.")
