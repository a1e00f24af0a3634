"""The Hugging Face Hub, through huggingface_hub and its cache."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import huggingface_hub as hub
from huggingface_hub import errors

from ti_loader.errors import AccessError, BadValueError, NotFoundError, TILoaderError, UnavailableError
from ti_loader.storage.base import HEAD, Blob, is_hidden
from ti_loader.storage.folder import LocalBlob


@contextmanager
def _refusals(location: str) -> Iterator[None]:
    try:
        yield
    except TILoaderError:
        raise
    except errors.GatedRepoError as error:
        raise AccessError(f"{location} is gated. Accept its terms and run `hf auth login`.") from error
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
        raise TILoaderError(
            f"The repository or revision of {location} does not exist, or is private: check it, or run `hf auth login`."
        ) from error
    except errors.RemoteEntryNotFoundError as error:
        raise NotFoundError(f"{location} does not exist in its repository. Check the file's name.") from error
    except errors.HFValidationError as error:
        raise BadValueError(f"{location} is not a Hub address: {error}") from error
    except Exception as error:  # The HTTP library behind huggingface_hub has no stable exception base.
        raise UnavailableError(f"Cannot fetch {location}, and it is not in the Hub cache: {error}") from error


class HubBlob(Blob):
    def __init__(self, repo: str, revision: str | None, path: str, size: int | None = None) -> None:
        super().__init__(f"hf://{repo}{f'@{revision}' if revision else ''}/{path}", size)
        self.repo, self.revision, self.path = repo, revision, path

    @classmethod
    def at(cls, location: str) -> "HubBlob":
        owner, name, path = [*location[len("hf://") :].split("/", 2), "", ""][:3]
        if not owner or not name:
            raise BadValueError(f"{location!r} names no repository. Write hf://owner/repo or hf://owner/repo/file.")
        name, _, revision = name.partition("@")
        return cls(f"{owner}/{name}", revision or None, path)

    def fetch(self, start: int, end: int) -> tuple[bytes, int]:
        if not self.name:
            raise NotFoundError(f"{self.location} holds no embedding files. Check the address.")
        with _refusals(self.location):
            cached = hub.try_to_load_from_cache(self.repo, self.path, revision=self.revision)
            if cached is None:
                url = hub.hf_hub_url(self.repo, self.path, revision=self.revision)
                with suppress(errors.RemoteEntryNotFoundError):  # The download below notes that in the cache.
                    size = self._size or hub.get_hf_file_metadata(url).size or 0
                    if size > HEAD:  # A LoRA or a model: fetch only what is asked for.
                        headers = hub.utils.build_hf_headers() | {"Range": f"bytes={start}-{end - 1}"}
                        reply = hub.get_session().get(url, headers=headers, follow_redirects=True)
                        hub.utils.hf_raise_for_status(reply)
                        return (reply.content if reply.status_code == 206 else reply.content[start:end]), size
            try:
                path = hub.hf_hub_download(self.repo, self.path, revision=self.revision)
            except errors.LocalEntryNotFoundError as error:
                if cached is None:
                    raise
                raise NotFoundError(f"{self.location} did not exist when the Hub was last reached.") from error
            return LocalBlob(path).fetch(start, end)

    def _sizes(self, folder: str) -> dict[str, int | None]:
        try:
            with _refusals(self.location):
                tree = hub.list_repo_tree(self.repo, folder or None, revision=self.revision, recursive=True)
                return {item.path: item.size for item in tree if isinstance(item, hub.RepoFile)}
        except UnavailableError:
            with _refusals(self.location):
                root = hub.snapshot_download(self.repo, revision=self.revision, local_files_only=True)
            cached = LocalBlob(os.path.join(root, folder)).files()
            return {os.path.relpath(blob.location, root).replace(os.sep, "/"): None for blob in cached}

    def files(self) -> list[Blob]:
        return [
            HubBlob(self.repo, self.revision, path, size)
            for path, size in self._sizes(self.path.rstrip("/")).items()
            if not any(map(is_hidden, path.split("/")))
        ]

    def sibling(self, name: str) -> Blob:
        return HubBlob(self.repo, self.revision, self.path.removesuffix(self.name) + name)
