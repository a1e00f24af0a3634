"""Reads and writes bytes in local folders, S3 and the Hugging Face Hub. Nothing here knows a file format.

A `Blob` is a file or folder that embeddings are read from. A `Store` is the place where a registry keeps its objects.
"""

from typing import TYPE_CHECKING

from ti_loader.errors import BadValueError
from ti_loader.storage.base import Blob, Store
from ti_loader.storage.folder import LocalBlob, checked_path
from ti_loader.storage.folder_store import FolderStore

if TYPE_CHECKING:
    from boto3 import Session

__all__ = ["Blob", "Store", "open_blob", "open_store"]


def _scheme(location: str) -> str:
    scheme, found, _ = location.partition("://")
    return scheme.lower() if found and scheme.isalnum() else ""


def open_blob(location: str, session: "Session | None" = None) -> Blob:
    """Return the file or folder at a path, an `s3://` address or an `hf://` address. Nothing is fetched yet."""
    scheme = _scheme(location)
    if scheme == "s3":
        from ti_loader.storage.s3 import S3Blob
        from ti_loader.storage.s3_bucket import Bucket

        return S3Blob(*Bucket.at(location, session))
    if scheme == "hf":
        from ti_loader.storage.hub import HubBlob

        return HubBlob.at(location)
    if scheme or not location or "\0" in location:
        raise BadValueError(f"Cannot read {location!r}. Give a path, s3://bucket/key or hf://owner/repo/file.")
    return LocalBlob(checked_path(location))


def open_store(location: str, session: "Session | None", seconds: float) -> Store:
    """Return the store in a folder or under an S3 prefix. It waits at most `seconds` for a reply or a lock."""
    scheme = _scheme(location)
    if scheme == "s3":
        from ti_loader.storage.s3 import S3Store
        from ti_loader.storage.s3_bucket import Bucket

        return S3Store.opened(*Bucket.at(location, session, seconds))
    if scheme or not location:
        raise BadValueError(f"Cannot keep a registry at {location!r}. Give a folder or s3://bucket/prefix.")
    return FolderStore(location, seconds)
