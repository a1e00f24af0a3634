"""Where a file that was read lies, for commands that list files or copy a folder's structure."""

import os

from ti_loader.sources.selection import SourceItem
from ti_loader.storage import open_blob


def path_below(source: str, item: SourceItem) -> str:
    """Where a file lies in the folder that was named, with forward slashes. A file that was named has only its name."""
    blob = open_blob(source)
    return blob.name if item.named else item.source.removeprefix(blob.location).replace(os.sep, "/").lstrip("/")


def identity_of(location: str) -> str:
    """One spelling for a file however it is reached, so that no file is called a duplicate of itself."""
    return location if "://" in location else os.path.realpath(location)
