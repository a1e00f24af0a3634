"""Erases versions for good, in two steps that are each safe to repeat.

A record counts how often its name was purged, and a file's key holds the count at the time of its upload.

1. The record is replaced by one without the purged versions and with a higher count. From then on nothing serves
   those versions, and no publisher can add a file under an earlier count.
2. Every file of an earlier count that the record does not list is removed, and so is every earlier copy of the record.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress

from ti_loader.errors import AccessError, NotFoundError, TILoaderError, UnavailableError
from ti_loader.registry import layout
from ti_loader.registry.record import ChangeStamp, Record
from ti_loader.registry.record_cache import RecordCache
from ti_loader.registry.writer import RecordWriter
from ti_loader.storage.base import Store, StoredCopy
from ti_loader.threads.parallel import each

MAX_SHOWN = 10
Leftovers = dict[str, TILoaderError]  # For each thing that could not be erased, the error that prevented it.


def has_files(records: RecordCache, address: layout.Address) -> bool:
    """Tell whether a name has any stored file. A first publish that was killed leaves one without a record."""
    (store := records.store(address.namespace)).tidy()
    return bool(store.copies(layout.blob_folder(address.name)))


def every_name(store: Store) -> list[str]:
    """List the names that have a record or a stored file."""
    with_files = (layout.name_of_blob(copy.key) for copy in store.copies(layout.BLOBS))
    return sorted({*layout.listed(store, layout.RECORDS), *filter(None, with_files)})


def purge(
    writer: RecordWriter, namespace: str | None, names: Sequence[str], number: int | None, note: str | None
) -> dict[str, list[int]]:
    """Purge version `number` of each name, or all versions for None, and return the numbers that were erased."""
    store, purged = writer.records.store(namespace), {name: list[int]() for name in names}

    def purge_one(name: str) -> Leftovers:
        def change(record: Record) -> Record:
            purged[name] = [own for own in record.numbers() if number in (None, own)]
            return record.without(number, stamp, stored_purges)

        stamp = ChangeStamp.new(note)
        try:
            stored_purges = _highest_count(store, name)
            record = writer.update(layout.Address(namespace, name), stamp, change)
        except NotFoundError, UnavailableError:
            raise
        except TILoaderError as error:  # One damaged or protected name must not stop the purge of the others.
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
    """Return the highest count of purges in the keys of a name's files.

    It is higher than the record's own count if the record was restored from a backup or removed by hand.
    """
    with suppress(AccessError):  # The versions must still stop being served. `erase_files` reports the refusal.
        counts = [layout.purges_of_blob(copy.key) for copy in store.copies(layout.blob_folder(name))]
        return max(filter(None, counts), default=0)
    return 0


def erase_files(store: Store, record: Record) -> Leftovers:
    """Remove the files that the record does not list and that no later record can. Return what could not be removed."""
    named, remains = set(map(record.blob_key, record.numbers())), Leftovers()

    def goes(copy: StoredCopy) -> bool:
        purges = layout.purges_of_blob(copy.key)
        return purges is not None and purges < record.purges and copy.key not in named

    for key in record.purged_keys_of_format_1() - named:
        remains |= _erase(store, key, lambda _: True)
    return remains | _erase(store, layout.blob_folder(record.name), goes)


def _erase(store: Store, key: str, goes: Callable[[StoredCopy], bool]) -> Leftovers:
    """Erase the copies under a key that `goes` selects, and return those that the store refused to erase.

    An outage is raised at once, since every further request would only wait for it too.
    """

    def erase(copy: StoredCopy) -> Leftovers:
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


def _unfinished(remains: Leftovers) -> TILoaderError:
    lines = [*remains][:MAX_SHOWN] + [f"and {len(remains) - MAX_SHOWN:,} more"] * (len(remains) > MAX_SHOWN)
    cause = next(iter(remains.values()))
    kind = AccessError if isinstance(cause, AccessError) else TILoaderError
    return kind("\n  ".join(["The purge is not complete. These remain:", *lines]) + f"\n{cause} Then purge again.")
