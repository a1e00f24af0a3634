"""S3, through boto3. Every request has a deadline."""

import base64
import hashlib
import random
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import boto3
from botocore import exceptions

from ti_loader.errors import BadValueError, NotFoundError, UnavailableError
from ti_loader.storage import s3_clients
from ti_loader.storage.base import Blob, Copy, Stored, is_hidden, no_answer
from ti_loader.storage.s3_callers import caller_of
from ti_loader.storage.s3_clients import anonymous_session
from ti_loader.storage.s3_errors import not_from_s3, refusals, status_of
from ti_loader.threads import deadlines

__all__ = ["Bucket", "S3Blob", "S3Store", "anonymous_session"]

SOURCE_SECONDS = 30  # The deadline for a source that is no registry.
PIECE = 64 << 10  # A download has its whole time again after each piece, and an upload has a second more for each.
_CUT_SHORT = exceptions.ResponseStreamingError, exceptions.IncompleteReadError, exceptions.ReadTimeoutError
_JITTER = random.SystemRandom()
T = TypeVar("T")


class Bucket:
    """One bucket as one session sees it. Its methods raise ti_loader's errors."""

    def __init__(self, name: str, session: boto3.Session, seconds: float) -> None:
        self.name, self.session, self.seconds = name, session, seconds
        self.attempts = s3_clients.ATTEMPTS

    @classmethod
    def at(cls, location: str, session: boto3.Session | None, seconds: float = SOURCE_SECONDS) -> tuple["Bucket", str]:
        """The bucket and key of a URI. It is split by hand, because `#` and `?` are legal in a key."""
        name, _, key = location[len("s3://") :].partition("/")
        if not name:
            raise BadValueError(f"{location!r} names no bucket. Write s3://bucket/key.")
        if session is not None and not hasattr(session, "client"):
            raise BadValueError(f"boto3_session is a {type(session).__name__}. Pass a boto3.Session.")
        with refusals(location):
            return cls(name, session or s3_clients.default_session(), seconds), key

    def uri(self, key: str) -> str:
        return f"s3://{self.name}/{key}"

    def _request(self, key: str, send: Callable[[Any], T], size: int = 0) -> T:
        """What `send` makes of the client, within the deadline."""

        def work() -> T:
            with refusals(self.uri(key)):
                client = s3_clients.client_of(self.session)
                self.attempts = client.meta.config.retries.get("total_max_attempts", self.attempts)
                while True:
                    try:
                        return send(client)
                    except exceptions.NoCredentialsError:
                        s3_clients.look_for_credentials_again(self.session)
                        raise
                    except exceptions.ClientError as error:
                        # R2 takes one write to a key in a second, and botocore does not wait for its 429.
                        if status_of(error) != 429 or deadlines.seconds_left() < 2:
                            raise
                    time.sleep(_JITTER.uniform(1, 1.5))

        seconds = self.seconds + size // PIECE
        return deadlines.within(seconds, work, no_answer(self.uri(key), seconds))

    def _checked(self, key: str, reply: dict[str, Any], field: str) -> dict[str, Any]:
        """botocore takes any page with status 200 for a reply, and leaves out the fields that it lacks."""
        if field not in reply:
            raise not_from_s3(self.uri(key))
        return reply

    def get(self, key: str, **conditions: str) -> dict[str, Any] | None:
        """The reply, with its body read. None if nothing is newer (304) or in the range (416)."""

        def send(client: Any) -> dict[str, Any] | None:
            for _ in range(self.attempts):
                try:
                    reply: dict[str, Any] = client.get_object(Bucket=self.name, Key=key, **conditions)
                except exceptions.ClientError as error:
                    if status_of(error) in (304, 416):
                        return None
                    raise
                try:
                    return self._checked(key, reply | {"Body": _whole(reply["Body"])}, "ETag")
                except _CUT_SHORT:  # botocore retries a request, but not the reading of its body.
                    continue
            raise UnavailableError(f"The download of {self.uri(key)} was cut short {self.attempts} times. Try again.")

        return self._request(key, send)

    def put(self, key: str, data: bytes, **conditions: str) -> str | None:
        """The new ETag, or None if a condition failed."""

        def send(client: Any) -> str | None:
            checksum = {}
            if client.meta.config.request_checksum_calculation == "when_required":  # Object Lock insists on one.
                checksum["ContentMD5"] = base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()
            try:
                reply = client.put_object(Bucket=self.name, Key=key, Body=data, **checksum, **conditions)
            except exceptions.ClientError as error:
                if status_of(error) in (409, 412) or error.response["Error"].get("Code") == "NoSuchKey":
                    return None
                raise
            return str(self._checked(key, reply, "ETag")["ETag"])

        return self._request(key, send, len(data))

    def delete(self, key: str, **version: str) -> None:
        reply = self._request(key, lambda client: client.delete_object(Bucket=self.name, Key=key, **version))
        facts = reply["ResponseMetadata"]
        if facts["HTTPStatusCode"] != 204 and facts["HTTPHeaders"].get("content-length") != "0":  # S3 sends no body.
            raise not_from_s3(self.uri(key))

    def _listed(self, client: Any, operation: str, prefix: str, field: str) -> list[dict[str, Any]]:
        items = []
        for page in client.get_paginator(operation).paginate(Bucket=self.name, Prefix=prefix):
            items += self._checked(prefix, page, "IsTruncated").get(field, ())
            deadlines.note_progress()
        return items

    def objects(self, prefix: str) -> dict[str, dict[str, Any]]:
        """What a listing says of each object under a prefix, by the rest of its key."""
        items = self._request(prefix, lambda client: self._listed(client, "list_objects_v2", prefix, "Contents"))
        return {item["Key"][len(prefix) :]: item for item in items}

    def has_any(self, prefix: str) -> bool:
        page = self._request(prefix, lambda client: client.list_objects_v2(Bucket=self.name, Prefix=prefix, MaxKeys=1))
        return "Contents" in self._checked(prefix, page, "IsTruncated")

    def versions(self, prefix: str) -> list[dict[str, Any]]:
        """Every version of every object under a prefix."""

        def send(client: Any) -> list[dict[str, Any]]:
            try:
                return self._listed(client, "list_object_versions", prefix, "Versions")
            except exceptions.ClientError as error:
                if status_of(error) != 501:  # A store that keeps no versions need not implement their listing.
                    raise
            return self._listed(client, "list_objects_v2", prefix, "Contents")

        return self._request(prefix, send)


def _whole(body: Any) -> bytes:
    pieces = []
    for piece in body.iter_chunks(PIECE):
        pieces.append(piece)
        if len(piece) == PIECE:
            deadlines.note_progress()
    return b"".join(pieces)


def _folder(key: str) -> str:
    return key if not key or key.endswith("/") else f"{key}/"


class S3Blob(Blob):
    def __init__(self, bucket: Bucket, key: str, size: int | None = None) -> None:
        super().__init__(bucket.uri(key), size)
        self.bucket, self.key = bucket, key
        self._same_object: dict[str, str] = {}

    def fetch(self, start: int, end: int) -> tuple[bytes, int]:
        if self.key == _folder(self.key):
            raise NotFoundError(f"{self.location} holds no embedding files. Check the prefix.")
        reply = self.bucket.get(self.key, Range=f"bytes={start}-{end - 1}", **self._same_object)
        if reply is None:
            return b"", 0
        self._same_object = {"IfMatch": reply["ETag"]}
        if "ContentRange" not in reply:  # HTTP lets a server answer a range with the whole.
            return reply["Body"][start:end], len(reply["Body"])
        return reply["Body"], int(reply["ContentRange"].rpartition("/")[2])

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
    """A `Store` under a prefix."""

    def __init__(self, bucket: Bucket, prefix: str, endpoint: str, caller: str) -> None:
        self.bucket, self.prefix, self.endpoint, self.caller = bucket, _folder(prefix), endpoint, caller
        self.location = bucket.uri(self.prefix).rstrip("/")
        self.identity: str | None = f"{endpoint} {self.location}"

    @classmethod
    def opened(cls, bucket: Bucket, prefix: str) -> "S3Store":
        """The store, even while no credentials can be had: a cache may still answer for it."""
        with refusals(uri := bucket.uri(prefix)):
            endpoint = s3_clients.endpoint_of(bucket.session, bucket.seconds, no_answer(uri, bucket.seconds))
            store = cls(bucket, prefix, endpoint, caller_of(bucket.session))
        if not s3_clients.has_client(bucket.session):
            # The client takes its settings from the environment as it is now. The first request reports any failure.
            deadlines.Flight(lambda: s3_clients.client_of(bucket.session), 0.25, no_answer(uri, 0.25)).wait()
        return store

    @property
    def attempts(self) -> int:
        return self.bucket.attempts

    def child(self, folder: str) -> "S3Store":
        return S3Store(self.bucket, self.prefix + folder, self.endpoint, self.caller)

    def get(self, key: str, known: Stored | None = None) -> Stored:
        reply = self.bucket.get(self.prefix + key, **({"IfNoneMatch": known.etag} if known else {}))
        if reply and reply.get("ContentType", "").startswith("text/html") and reply["Body"].lstrip().startswith(b"<"):
            raise not_from_s3(self.bucket.uri(self.prefix + key))  # A web server's page may have an ETag too.
        return Stored(reply["Body"], reply["ETag"]) if reply else known or Stored(b"")

    def swap(self, key: str, data: bytes, old: Stored | None) -> Stored | None:
        etag = self.bucket.put(self.prefix + key, data, **({"IfMatch": old.etag} if old else {"IfNoneMatch": "*"}))
        return None if etag is None else Stored(data, etag)

    def tags(self, folder: str) -> dict[str, str]:
        found = self.bucket.objects(f"{self.prefix}{folder}/")
        return {rest: item["ETag"] for rest, item in found.items() if rest and "/" not in rest}

    def has_any(self, folder: str) -> bool:
        return self.bucket.has_any(f"{self.prefix}{folder}/")

    def copies(self, key: str) -> list[Copy]:
        return [
            Copy(item["Key"][len(self.prefix) :], item.get("VersionId"), item.get("IsLatest", True))
            for item in self.bucket.versions(self.prefix + key)
            if key.endswith("/") or item["Key"] == self.prefix + key
        ]

    def erase(self, copy: Copy) -> None:
        """Without its version's id, a deletion from a versioned bucket would only hide the object."""
        with suppress(NotFoundError):
            self.bucket.delete(self.prefix + copy.key, **({"VersionId": copy.version_id} if copy.version_id else {}))

    def tidy(self) -> None:
        """S3 keeps nothing of an upload that was cut short."""
