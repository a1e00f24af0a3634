"""Reads files from the Hugging Face Hub through huggingface_hub, and from its cache when the Hub does not answer."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TypedDict

import huggingface_hub as hub
from huggingface_hub import constants, errors

from ti_loader.errors import AccessError, BadValueError, NotFoundError, TILoaderError, UnavailableError
from ti_loader.storage.base import HEAD, Blob, is_hidden
from ti_loader.storage.folder import LocalBlob
from ti_loader.storage.ranges import FileVersion, RangeCache


class _Repository(TypedDict):
    """The arguments that name a repository in huggingface_hub's functions."""

    repo_id: str
    repo_type: str
    revision: str | None


def _refusal(location: str, error: Exception) -> TILoaderError:
    """Translate one of huggingface_hub's errors into ti_loader's, with advice."""
    if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, errors.HfHubHTTPError):
        error = error.__cause__  # A download reports even a refusal as a file that is not in the cache.
    if isinstance(error, errors.GatedRepoError):
        return AccessError(f"{location} is gated. Accept its terms and run `hf auth login`.")
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return NotFoundError(f"{location} does not exist in its repository. Check the file's name.")
    is_denied = isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403)
    is_missing = isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError)
    if is_denied and (hub.get_token() or not is_missing):
        return AccessError(
            f"The Hub denied access to {location}: the token is wrong, has expired or may not read that repository. "
            "Check HF_TOKEN, or run `hf auth login`."
        )
    if is_missing:  # To a caller with no token, the Hub does not tell a private repository from a missing one.
        return (AccessError if is_denied else TILoaderError)(
            f"The repository or revision of {location} does not exist, or is private: check it, or run `hf auth login`."
        )
    return UnavailableError(f"Cannot fetch {location}, and it is not in the Hub cache: {error}")


@contextmanager
def _refusals(location: str) -> Iterator[None]:
    try:
        yield
    except TILoaderError:
        raise
    except Exception as error:  # The HTTP library behind huggingface_hub has no stable exception base.
        raise _refusal(location, error) from error


class HubBlob(Blob):
    """A file or folder of a Hub repository.

    A small file is downloaded whole. Of a large one, only the ranges that are read are downloaded.

    Attributes:
        failure: The error with which the Hub failed, for this file or for the folder or sibling that led to it. Once it
            is set, the Hub is not asked again and only the caches are used.
    """

    def __init__(self, uri: hub.HfUri, size: int | None = None, failure: TILoaderError | None = None) -> None:
        super().__init__(uri.to_uri().replace("hf://models/", "hf://", 1), size)
        self.uri, self.failure = uri, failure
        self._where: _Repository = {"repo_id": uri.id, "repo_type": uri.type, "revision": uri.revision}
        self._ranges = RangeCache(
            f"{constants.ENDPOINT} {uri.type} {uri.id} {uri.revision or constants.DEFAULT_REVISION}"
        )
        self._found: LocalBlob | FileVersion | None = None

    @classmethod
    def at(cls, location: str) -> HubBlob:
        try:
            uri = hub.parse_hf_uri("hf://" + location.partition("://")[2])
        except errors.HfUriError as error:
            raise BadValueError(f"{location!r} names no repository. Write hf://owner/repo[/file]. ({error})") from error
        if uri.is_bucket:
            raise BadValueError(f"{location} is a bucket, not a repository. Download its files with `hf buckets`.")
        return cls(uri)

    def fetch(self, start: int, end: int) -> tuple[bytes, int]:
        if not self.uri.path_in_repo:
            raise NotFoundError(f"{self.location} holds no embedding files. Check the address.")
        found = self._found = self._found or self._find()
        if isinstance(found, LocalBlob):
            return found.fetch(start, end)
        return self._ranges.read(found, start, end, lambda: self._download_range(start, end)), found.size

    def _find(self) -> LocalBlob | FileVersion:
        """Return the whole file on the local disk, or for a large file the version whose ranges are to be read."""
        if not self.failure:
            try:
                with _refusals(self.location):
                    return self._on_the_hub()
            except NotFoundError:
                raise
            except TILoaderError as error:
                self.failure = error
        if found := self._whole_in_cache() or self._ranges.version_of(self.uri.path_in_repo):
            return found
        if self._cached_paths():
            raise NotFoundError(f"{self.location} is a folder with no embedding files in the Hub cache.")
        raise self.failure

    def _on_the_hub(self) -> LocalBlob | FileVersion:
        path = self.uri.path_in_repo
        if self._size is None or self._size > HEAD:
            facts = hub.get_hf_file_metadata(hub.hf_hub_url(filename=path, **self._where))
            cached = self._whole_in_cache()
            if cached and facts.commit_hash and facts.commit_hash in cached.location:
                return cached
            if not cached and facts.size and facts.size > HEAD:  # Such as a LoRA, of which little is needed.
                return FileVersion(path, facts.size, facts.etag or "")
        return LocalBlob(str(hub.hf_hub_download(filename=path, **self._where)))

    def _whole_in_cache(self) -> LocalBlob | None:
        cached = hub.try_to_load_from_cache(filename=self.uri.path_in_repo, **self._where)
        return LocalBlob(cached) if isinstance(cached, str) else None

    def _download_range(self, start: int, end: int) -> bytes:
        if self.failure:
            raise self.failure
        with _refusals(self.location):
            reply = hub.get_session().get(
                hub.hf_hub_url(filename=self.uri.path_in_repo, **self._where),
                headers=hub.utils.build_hf_headers() | {"Range": f"bytes={start}-{end - 1}"},
                follow_redirects=True,
                timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            )
            hub.utils.hf_raise_for_status(reply)
            return reply.content if reply.status_code == 206 else reply.content[start:end]

    def _cached_paths(self) -> list[str]:
        """List the files below this folder that can be read with no network."""
        paths, root = set(self._ranges.paths()), None
        try:
            root = str(hub.snapshot_download(local_files_only=True, **self._where))
        except errors.LocalEntryNotFoundError as error:
            root = getattr(error, "snapshot_path", None)
        with suppress(NotFoundError):
            for blob in LocalBlob(root).files() if root else ():
                paths.add(os.path.relpath(blob.location, root).replace(os.sep, "/"))
        prefix = self.uri.path_in_repo and f"{self.uri.path_in_repo}/"
        return [path for path in paths if path.startswith(prefix)]

    def _sizes(self) -> dict[str, int | None]:
        """Map each file below this folder to its size. Offline, these are the cached files, with no sizes."""
        if not self.failure:
            try:
                with _refusals(self.location):
                    tree = hub.list_repo_tree(path_in_repo=self.uri.path_in_repo or None, recursive=True, **self._where)
                    return {item.path: item.size for item in tree if isinstance(item, hub.RepoFile)}
            except UnavailableError as error:
                self.failure = error
        if isinstance(self.failure, UnavailableError) and (paths := self._cached_paths()):
            return dict.fromkeys(paths)
        raise self.failure

    def files(self) -> list[Blob]:
        return [
            HubBlob(replace(self.uri, path_in_repo=path), size, self.failure)
            for path, size in self._sizes().items()
            if not any(map(is_hidden, path.split("/")))
        ]

    def sibling(self, name: str) -> Blob:
        """While the Hub does not answer, a sibling that is not in the cache is taken not to exist."""
        uri = replace(self.uri, path_in_repo=self.uri.path_in_repo.removesuffix(self.name) + name)
        return HubBlob(uri, failure=self.failure and NotFoundError(f"{name} is not in the Hub cache."))
