"""Where everything is kept. A namespace is the same tree again, under `namespaces/NAMESPACE`.

registry.json                  The format.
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
    return root if namespace is None else root.child(f"{NAMESPACES}/{quote(namespace)}")


def record_key(name: str) -> str:
    return f"{RECORDS}/{quote(name)}.json"


def marker_key(name: str) -> str:
    return f"{MARKERS}/{quote(name)}.json"


def listed(store: Store, folder: str) -> dict[str, str]:
    """The names that have a record or a marker, each with the store's tag for it."""
    tags = store.tags(folder)
    return {unquote(file.removesuffix(".json")): tag for file, tag in tags.items() if file.endswith(".json")}


def blob_folder(name: str) -> str:
    return f"{BLOBS}{quote(name)}.d/"


def blob_key(name: str, digest: str, purges: int | None) -> str:
    return f"{BLOBS}sha256/{digest}" if purges is None else f"{blob_folder(name)}{purges}-{digest}"


def name_of_blob(key: str) -> str | None:
    folder = key.split("/")[1]
    return unquote(folder.removesuffix(".d")) if folder.endswith(".d") else None


def purges_of_blob(key: str) -> int | None:
    """None for a key that is not one of ours."""
    purges, _, digest = key.rpartition("/")[2].partition("-")
    return int(purges) if purges.isdecimal() and len(digest) == 64 else None
