"""Folders, S3 and the Hugging Face Hub, as bytes. Nothing here knows a format."""

from typing import TYPE_CHECKING

from ti_loader.errors import BadValueError
from ti_loader.storage.base import Blob, Store
from ti_loader.storage.folder import FolderStore, LocalBlob, checked_path

if TYPE_CHECKING:
    from boto3 import Session

__all__ = ["Blob", "Store", "open_blob", "open_store"]


def _scheme(location: str) -> str:
    scheme, found, _ = location.partition("://")
    return scheme.lower() if found and scheme.isalnum() else ""


def open_blob(location: str, session: "Session | None" = None) -> Blob:
    """The file or folder at a location. Nothing is fetched yet."""
    scheme = _scheme(location)
    if scheme == "s3":
        from ti_loader.storage.s3 import Bucket, S3Blob

        return S3Blob(*Bucket.at(location, session))
    if scheme == "hf":
        from ti_loader.storage.hub import HubBlob

        return HubBlob.at(location)
    if scheme or not location or "\0" in location:
        raise BadValueError(f"Cannot read {location!r}. Give a path, s3://bucket/key or hf://owner/repo/file.")
    return LocalBlob(checked_path(location))


def open_store(location: str, session: "Session | None", seconds: float) -> Store:
    """The folder or S3 prefix at a location, for reading and writing. It waits `seconds` for a reply or a lock."""
    scheme = _scheme(location)
    if scheme == "s3":
        from ti_loader.storage.s3 import Bucket, S3Store

        return S3Store.opened(*Bucket.at(location, session, seconds))
    if scheme or not location:
        raise BadValueError(f"Cannot keep a registry at {location!r}. Give a folder or s3://bucket/prefix.")
    return FolderStore(location, seconds)
