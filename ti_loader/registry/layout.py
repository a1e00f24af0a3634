"""Says under which keys a registry keeps its objects. A namespace is the same tree under `namespaces/NAMESPACE`.

registry.json                  The version of the format. The code calls this object the mark.
names/NAME.json                A name's record.
deleted/NAME.json              A marker on a name that may be hidden, so that a listing need not read each record.
blobs/NAME.d/PURGES-DIGEST     A version's safetensors file. PURGES is how often the name had been purged before.
blobs/sha256/DIGEST            The file of a version from format 1. It holds its name, so no two names share one.
"""

from typing import NamedTuple
from urllib.parse import quote, unquote

from ti_loader.storage.base import Store

FORMAT = 2
MARK = "registry.json"
RECORDS, MARKERS, NAMESPACES, BLOBS = "names", "deleted", "namespaces", "blobs/"


class Address(NamedTuple):
    """A name and its namespace, which is None in the root."""

    namespace: str | None
    name: str


def store_of(root: Store, namespace: str | None) -> Store:
    """Return the store of a namespace, or the root's for None."""
    return root if namespace is None else root.child(f"{NAMESPACES}/{quote(namespace)}")


def record_key(name: str) -> str:
    return f"{RECORDS}/{quote(name)}.json"


def marker_key(name: str) -> str:
    return f"{MARKERS}/{quote(name)}.json"


def listed(store: Store, folder: str) -> dict[str, str]:
    """Map each name in the folder of records or of markers to its tag, which changes whenever its object does."""
    tags = store.tags(folder)
    return {unquote(file.removesuffix(".json")): tag for file, tag in tags.items() if file.endswith(".json")}


def blob_folder(name: str) -> str:
    return f"{BLOBS}{quote(name)}.d/"


def blob_key(name: str, digest: str, purges: int | None) -> str:
    """Return the key of a version's file. `purges` is None for a version that was published in format 1."""
    return f"{BLOBS}sha256/{digest}" if purges is None else f"{blob_folder(name)}{purges}-{digest}"


def name_of_blob(key: str) -> str | None:
    """Return the name that a file's key belongs to, or None if the key is in no name's folder."""
    folder = key.split("/")[1]
    return unquote(folder.removesuffix(".d")) if folder.endswith(".d") else None


def purges_of_blob(key: str) -> int | None:
    """Return the count of purges in a file's key, or None if the key does not have the form `PURGES-DIGEST`."""
    purges, _, digest = key.rpartition("/")[2].partition("-")
    return int(purges) if purges.isdecimal() and len(digest) == 64 else None
