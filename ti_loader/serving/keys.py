"""Checks API keys, which decide who may call and which namespace of the registry each caller reaches."""

import hashlib
import json
import logging
import re
from pathlib import Path

from ti_loader.errors import BadValueError, TILoaderError
from ti_loader.registry.names import checked_namespace
from ti_loader.serving.protocol import KEY_HEADER, HttpRefusal

_DIGEST = re.compile("[0-9a-f]{64}")
_EXAMPLE = '{"<SHA-256 of a key, in hex>": "acme"}'
_log = logging.getLogger(__name__)


class ApiKeys:
    """The keys that the server accepts: those in a file, which is read again when it changes, and the operator's.

    Keys are looked up by their digests, so the time of a lookup tells nothing about a key.

    Args:
        file: A JSON file that maps each key's SHA-256 to its namespace, or to null for the root alone.
        operator: One key that reaches the registry as the server was given it.
    """

    def __init__(self, file: Path | None, operator: str | None) -> None:
        self._file, self._operator = file, _digest(operator.strip().encode()) if operator else None
        self._state = _state_of(file) if file else None
        self._namespaces = read_keys(file) if file else {}
        self._complaint: object = None

    @property
    def is_open(self) -> bool:
        """Whether there is neither a file nor an operator's key, so that every caller is let in."""
        return not (self._file or self._operator)

    def namespace_for(self, headers: dict[bytes, bytes]) -> str | None:
        """The namespace of the key in a request's headers. Raises a 401 if it has no valid one."""
        if self.is_open:
            return None
        self._refresh()
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        for key in (headers.get(KEY_HEADER.lower().encode()), token.strip() if scheme.lower() == b"bearer" else None):
            if key and ((digest := _digest(key)) in self._namespaces or digest == self._operator):
                return self._namespaces.get(digest)
        raise HttpRefusal(
            401, f"The API key is missing or wrong. Send it in the header {KEY_HEADER}, or as a Bearer token."
        )

    def _refresh(self) -> None:
        if not self._file or (state := _state_of(self._file)) == self._state:
            return
        try:
            self._namespaces, self._state = read_keys(self._file), state
        except TILoaderError as error:  # It may be half written, and that must not lock everybody out.
            if not isinstance(error.__cause__, OSError):  # Such a cause may pass while the file stays the same.
                self._state = state
            if self._complaint != (complaint := (state, str(error))):
                self._complaint = complaint
                _log.error("%s The keys that were read before stay in force.", error)


def read_keys(file: Path) -> dict[str, str | None]:
    """Read the namespace for each digest. No error quotes an entry, which could be a key that was not hashed."""
    try:
        pairs = json.loads(file.read_bytes(), object_pairs_hook=tuple)  # As pairs, to see a digest that is there twice.
    except OSError as error:
        raise BadValueError(f"Cannot read the keys in {file}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise BadValueError(f"{file} is not valid JSON ({error}). Write {_EXAMPLE}.") from error
    if not isinstance(pairs, tuple):
        raise BadValueError(f"{file} holds no JSON object. Write {_EXAMPLE}.")
    namespaces: dict[str, str | None] = {}
    for number, (text, namespace) in enumerate(pairs, 1):
        if not _DIGEST.fullmatch(digest := text.strip().lower()):
            raise BadValueError(f"Entry {number} of {file} does not begin with a digest. Write {_EXAMPLE}.")
        try:
            checked = None if namespace is None else checked_namespace(namespace)
        except BadValueError as error:
            raise BadValueError(
                f"The value of entry {number} of {file} is not a valid namespace. Use lower-case letters, digits, "
                "'_', '-', '+' and single inner dots, or null for the root."
            ) from error
        if namespaces.setdefault(digest, checked) != checked:
            raise BadValueError(f"Entry {number} of {file} gives a key a second namespace. Remove one of them.")
    return namespaces


def _digest(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()


def _state_of(file: Path) -> tuple[int, ...] | None:
    """Return a value that changes when the file is written or replaced, as when Kubernetes swaps a secret's link."""
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
