"""Lists and verifies a whole root or namespace.

These functions ask the store itself, and never fall back from a namespace to the root.
"""

from contextlib import suppress

from ti_loader.errors import AccessError, NotFoundError, TILoaderError, UnavailableError
from ti_loader.registry import layout
from ti_loader.registry.reader import VersionReader, stored_blob
from ti_loader.registry.record_cache import RecordCache
from ti_loader.threads.parallel import each


def names(reader: VersionReader, namespace: str | None, *, deleted: bool) -> list[str]:
    """List the names in use, or the deleted ones. Only names with a marker can be hidden, so only theirs are read."""
    store = reader.records.store(namespace)
    every = set(layout.listed(store, layout.RECORDS))
    marked = sorted(every.intersection(layout.listed(store, layout.MARKERS)))
    records = each(lambda name: reader.record(layout.Address(namespace, name)), marked, label="Reading")
    in_use = sorted(every - {record.name for record in records if record.is_hidden})
    reader.suggestions.replace(namespace, in_use)
    return [record.name for record in records if record.deleted] if deleted else in_use


def tags(records: RecordCache, namespace: str | None) -> dict[str, str]:
    """Map every name to the store's tag for its record, or raise `NotFoundError` if there is no registry here."""
    if not (found := layout.listed(records.store(namespace), layout.RECORDS)):
        require_registry(records, namespace)
    return found


def require_registry(records: RecordCache, namespace: str | None) -> None:
    """Refuse a location with no registry, so that a wrong path or an unmounted disk does not pass for an empty one."""
    store = records.store(namespace)
    for own in (store, records.root):
        with suppress(NotFoundError):
            own.get(layout.MARK)
            return
    with suppress(AccessError):
        if records.root.has_any(layout.NAMESPACES):  # A root has no mark until something is published in it.
            return
    raise NotFoundError(f"There is no registry at {store.location}. Check the location, or publish something there.")


def verify(reader: VersionReader, namespace: str | None) -> dict[str, str]:
    """Read every record and file, and return the problems by name or by `name@version`."""
    store = reader.records.store(namespace)

    def check(name: str) -> dict[str, str]:
        address, problems = layout.Address(namespace, name), {}
        try:
            record = reader.record(address)
            for number in record.numbers():
                try:
                    stored_blob(store, record, number)
                except UnavailableError:
                    raise
                except TILoaderError as error:
                    problems[number] = str(error)
            kept = reader.record(address).numbers() if problems else ()  # A file that was purged meanwhile is no loss.
        except UnavailableError:
            raise
        except TILoaderError as error:
            return {name: str(error)}
        return {f"{name}@{number}": problems[number] for number in kept if number in problems}

    results = each(check, sorted(tags(reader.records, namespace)), label="Verifying")
    return {subject: problem for result in results for subject, problem in result.items()}
