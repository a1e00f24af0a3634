"""Reads and writes ledgers. A ledger is a JSON file in a mirror that records which files a sync has put there.

Each root and each namespace that is synced into the folder has its own ledger. It holds the digest of each file that a
sync wrote or was about to write, so a file with any other digest is the user's. It also holds the store's tag for each
record, so a name whose tag is unchanged costs no request.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ti_loader.errors import TILoaderError, check_format
from ti_loader.storage.base import Store
from ti_loader.storage.folder import refusals

FORMAT = 1


@dataclass
class MirroredName:
    """What a ledger records about one name.

    Attributes:
        files: For each file that a sync may have written, the digests that it may have.
        done: The state in which the last sync left the name: the selector, the record's tag, and the size and
            modification time of each file. It is empty until the name has been mirrored completely.
    """

    files: dict[str, list[str]] = field(default_factory=dict)
    done: str = ""


def _hashed(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def stem_of(root: Store, namespace: str | None) -> str:
    """Return the name of a ledger's file, without `.json`. A namespace's begins with that of its root."""
    own = _hashed(root.identity or os.path.realpath(root.location))
    return own if namespace is None else f"{own}-{_hashed(namespace)}"


def to_bytes(entries: Mapping[str, MirroredName]) -> bytes:
    return json.dumps({"format": FORMAT, "names": {name: vars(entry) for name, entry in entries.items()}}).encode()


def read(path: Path) -> dict[str, MirroredName]:
    """Read a ledger, and refuse one that is damaged or names a file outside its folder."""
    with refusals("read", path):
        data = path.read_bytes()
    try:
        fields = json.loads(data)
        check_format(str(path), fields["format"], FORMAT)
        entries = {name: MirroredName(own["files"], own["done"]) for name, own in fields["names"].items()}
        if any(os.path.basename(file) != file for entry in entries.values() for file in entry.files):
            raise ValueError("it names a file in another folder")
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise TILoaderError(
            f"{path} is damaged ({error}), so it is not known which files a sync wrote. Remove it, and sync with force."
        ) from error
    return entries
