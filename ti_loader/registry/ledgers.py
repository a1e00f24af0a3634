"""What a mirror's folder says of the files that were synced into it. Each root and namespace has a ledger there.

A ledger has the digest of each file that a sync wrote or was about to write. A file with another digest is the user's.
It also has each record's tag, so a name whose tag is unchanged costs no request.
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
class Entry:
    """What the ledger has for one name.

    Attributes:
        files: For each file that may be ours, the digests that it may have.
        done: Once the name is mirrored: the selector, the record's tag, and the size and time of each file.
    """

    files: dict[str, list[str]] = field(default_factory=dict)
    done: str = ""


def _hashed(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def stem_of(root: Store, namespace: str | None) -> str:
    """The name of a ledger's file. A namespace's begins with its root's."""
    own = _hashed(root.identity or os.path.realpath(root.location))
    return own if namespace is None else f"{own}-{_hashed(namespace)}"


def to_bytes(entries: Mapping[str, Entry]) -> bytes:
    return json.dumps({"format": FORMAT, "names": {name: vars(entry) for name, entry in entries.items()}}).encode()


def read(path: Path) -> dict[str, Entry]:
    with refusals("read", path):
        data = path.read_bytes()
    try:
        fields = json.loads(data)
        check_format(str(path), fields["format"], FORMAT)
        entries = {name: Entry(own["files"], own["done"]) for name, own in fields["names"].items()}
        if any(os.path.basename(file) != file for entry in entries.values() for file in entry.files):
            raise ValueError("it names a file in another folder")
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise TILoaderError(
            f"{path} is damaged ({error}), so it is not known which files a sync wrote. Remove it, and sync with force."
        ) from error
    return entries
