"""Presents S3 as a `Blob` to read embeddings from, and as a `Store` for a registry."""

from contextlib import suppress

from ti_loader.errors import NotFoundError
from ti_loader.storage import s3_clients
from ti_loader.storage.base import Blob, StoredCopy, StoredObject, is_hidden, no_answer
from ti_loader.storage.s3_bucket import Bucket, ReadOptions
from ti_loader.storage.s3_callers import caller_of
from ti_loader.storage.s3_clients import anonymous_session
from ti_loader.storage.s3_errors import not_from_s3, refusals
from ti_loader.threads import deadlines

__all__ = ["S3Blob", "S3Store", "anonymous_session"]


def _folder(key: str) -> str:
    """Return a key as a folder's prefix: with a final slash, unless it is empty and so means the whole bucket."""
    return key if not key or key.endswith("/") else f"{key}/"


class S3Blob(Blob):
    """An object in S3, or the prefix of several."""

    def __init__(self, bucket: Bucket, key: str, size: int | None = None) -> None:
        super().__init__(bucket.uri(key), size)
        self.bucket, self.key = bucket, key
        self._same_object: ReadOptions = {}  # After the first range, the others must come from the same object.

    def fetch(self, start: int, end: int) -> tuple[bytes, int]:
        if self.key == _folder(self.key):
            raise NotFoundError(f"{self.location} holds no embedding files. Check the prefix.")
        reply = self.bucket.get(self.key, {**self._same_object, "Range": f"bytes={start}-{end - 1}"})
        if reply is None:
            return b"", 0
        self._same_object = {"IfMatch": reply.etag}
        if reply.content_range is None:  # HTTP lets a server answer a range with the whole.
            return reply.data[start:end], len(reply.data)
        return reply.data, int(reply.content_range.rpartition("/")[2])

    def files(self) -> list[Blob]:
        prefix = _folder(self.key)
        return [
            S3Blob(self.bucket, prefix + rest, item["Size"])
            for rest, item in self.bucket.objects(prefix).items()
            if rest != _folder(rest) and not any(map(is_hidden, rest.split("/")))
        ]

    def sibling(self, name: str) -> Blob:
        return S3Blob(self.bucket, self.key.removesuffix(self.name) + name)


class S3Store:
    """A `Store` under a prefix of an S3 bucket."""

    def __init__(self, bucket: Bucket, prefix: str, endpoint: str, caller: str) -> None:
        self.bucket, self.prefix, self.endpoint, self.caller = bucket, _folder(prefix), endpoint, caller
        self.location = bucket.uri(self.prefix).rstrip("/")
        self.identity: str | None = f"{endpoint} {self.location}"

    @classmethod
    def opened(cls, bucket: Bucket, prefix: str) -> S3Store:
        """Open the store. This works even while no credentials can be found, so that cached answers stay usable."""
        with refusals(uri := bucket.uri(prefix)):
            endpoint = s3_clients.endpoint_of(bucket.session, bucket.seconds, no_answer(uri, bucket.seconds))
            store = cls(bucket, prefix, endpoint, caller_of(bucket.session))
        if not s3_clients.has_client(bucket.session):
            # The client takes its settings from the environment as it is now. The first request reports any failure.
            deadlines.TimedTask(lambda: s3_clients.client_of(bucket.session), 0.25, no_answer(uri, 0.25)).wait()
        return store

    @property
    def attempts(self) -> int:
        return self.bucket.attempts

    def child(self, folder: str) -> S3Store:
        return S3Store(self.bucket, self.prefix + folder, self.endpoint, self.caller)

    def get(self, key: str, known: StoredObject | None = None) -> StoredObject:
        reply = self.bucket.get(self.prefix + key, {"IfNoneMatch": known.etag} if known else {})
        if reply and reply.content_type.startswith("text/html") and reply.data.lstrip().startswith(b"<"):
            raise not_from_s3(self.bucket.uri(self.prefix + key))  # A web server's page may have an ETag too.
        return StoredObject(reply.data, reply.etag) if reply else known or StoredObject(b"")

    def swap(self, key: str, data: bytes, old: StoredObject | None) -> StoredObject | None:
        etag = self.bucket.put(self.prefix + key, data, old.etag if old else None)
        return None if etag is None else StoredObject(data, etag)

    def tags(self, folder: str) -> dict[str, str]:
        found = self.bucket.objects(f"{self.prefix}{folder}/")
        return {rest: item["ETag"] for rest, item in found.items() if rest and "/" not in rest}

    def has_any(self, folder: str) -> bool:
        return self.bucket.has_any(f"{self.prefix}{folder}/")

    def copies(self, key: str) -> list[StoredCopy]:
        return [
            copy._replace(key=copy.key[len(self.prefix) :])
            for copy in self.bucket.versions(self.prefix + key)
            if key.endswith("/") or copy.key == self.prefix + key
        ]

    def erase(self, copy: StoredCopy) -> None:
        """Delete a copy by its version's id. Without the id, a versioned bucket would only hide the object."""
        with suppress(NotFoundError):
            self.bucket.delete(self.prefix + copy.key, copy.version_id)

    def tidy(self) -> None:
        """Do nothing, since S3 keeps no part of an upload that was cut short."""
