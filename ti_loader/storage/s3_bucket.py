"""Sends requests to an S3 bucket through boto3, each with a deadline."""

import base64
import hashlib
import random
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple, TypedDict

import boto3
from botocore import exceptions

from ti_loader.errors import BadValueError, UnavailableError
from ti_loader.storage import s3_clients
from ti_loader.storage.base import StoredCopy, no_answer
from ti_loader.storage.s3_errors import not_from_s3, refusals, status_of
from ti_loader.threads import deadlines

if TYPE_CHECKING:
    from botocore.response import StreamingBody
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_s3.type_defs import DeleteObjectRequestTypeDef, ObjectTypeDef, PutObjectRequestTypeDef

SOURCE_SECONDS = 30  # The deadline for reading an `s3://` source. A registry sets its own.
# A download's deadline is renewed after each piece of this size, and an upload gets an extra second for each piece.
PIECE = 64 << 10
_CUT_SHORT = exceptions.ResponseStreamingError, exceptions.IncompleteReadError, exceptions.ReadTimeoutError
_JITTER = random.SystemRandom()


class ReadOptions(TypedDict, total=False):
    """The range and the conditions of a download, under boto3's names."""

    Range: str
    IfMatch: str
    IfNoneMatch: str


class Download(NamedTuple):
    """The body of a reply, and the headers that describe it."""

    data: bytes
    etag: str
    content_type: str
    content_range: str | None


class Bucket:
    """The requests that ti_loader makes to one bucket, with one session. Its methods raise ti_loader's errors."""

    def __init__(self, name: str, session: boto3.Session, seconds: float) -> None:
        self.name, self.session, self.seconds = name, session, seconds
        self.attempts = s3_clients.ATTEMPTS

    @classmethod
    def at(cls, location: str, session: boto3.Session | None, seconds: float = SOURCE_SECONDS) -> tuple["Bucket", str]:
        """Return the bucket and the key of an address. No URL parser is used, since `#` and `?` are legal in a key."""
        name, _, key = location[len("s3://") :].partition("/")
        if not name:
            raise BadValueError(f"{location!r} names no bucket. Write s3://bucket/key.")
        if session is not None and not hasattr(session, "client"):
            raise BadValueError(f"boto3_session is a {type(session).__name__}. Pass a boto3.Session.")
        with refusals(location):
            return cls(name, session or s3_clients.default_session(), seconds), key

    def uri(self, key: str) -> str:
        return f"s3://{self.name}/{key}"

    def _request[T](self, key: str, send: Callable[["S3Client"], T], size: int = 0) -> T:
        """Call `send` with the S3 client under the deadline. An upload of `size` bytes is given more time."""

        def work() -> T:
            with refusals(self.uri(key)):
                client = s3_clients.client_of(self.session)
                retries = getattr(client.meta.config, "retries", {})
                self.attempts = retries.get("total_max_attempts", self.attempts)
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

    def _require(self, key: str, reply: Mapping[str, object], field: str) -> None:
        """Refuse a reply that lacks a field which S3 always sends.

        botocore accepts any page with status 200 as a reply, and simply leaves out the fields that it cannot find.
        """
        if field not in reply:
            raise not_from_s3(self.uri(key))

    def get(self, key: str, options: ReadOptions) -> Download | None:
        """Download an object. Returns None if it is unchanged (status 304) or has nothing in the range (416)."""

        def send(client: "S3Client") -> Download | None:
            for _ in range(self.attempts):
                try:
                    reply = client.get_object(Bucket=self.name, Key=key, **options)
                except exceptions.ClientError as error:
                    if status_of(error) in (304, 416):
                        return None
                    raise
                try:
                    data = _read_body(reply["Body"])
                except _CUT_SHORT:  # botocore retries a request, but not the reading of its body.
                    continue
                self._require(key, reply, "ETag")
                return Download(data, reply["ETag"], reply.get("ContentType", ""), reply.get("ContentRange"))
            raise UnavailableError(f"The download of {self.uri(key)} was cut short {self.attempts} times. Try again.")

        return self._request(key, send)

    def put(self, key: str, data: bytes, old_etag: str | None) -> str | None:
        """Upload an object if it still has `old_etag`, or, when that is None, if it does not exist yet.

        Returns the new ETag, or None if the condition failed.
        """

        def send(client: "S3Client") -> str | None:
            request: PutObjectRequestTypeDef = {"Bucket": self.name, "Key": key, "Body": data}
            if old_etag is None:
                request["IfNoneMatch"] = "*"
            else:
                request["IfMatch"] = old_etag
            # Object Lock insists on a checksum, so send MD5 where boto3 adds none of its own.
            if getattr(client.meta.config, "request_checksum_calculation", None) == "when_required":
                request["ContentMD5"] = base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()
            try:
                reply = client.put_object(**request)
            except exceptions.ClientError as error:
                if status_of(error) in (409, 412) or error.response["Error"].get("Code") == "NoSuchKey":
                    return None
                raise
            self._require(key, reply, "ETag")
            return reply["ETag"]

        return self._request(key, send, len(data))

    def delete(self, key: str, version_id: str | None) -> None:
        """Delete an object, or one of its versions in a versioned bucket."""
        request: DeleteObjectRequestTypeDef = {"Bucket": self.name, "Key": key}
        if version_id:
            request["VersionId"] = version_id
        facts = self._request(key, lambda client: client.delete_object(**request))["ResponseMetadata"]
        if facts["HTTPStatusCode"] != 204 and facts["HTTPHeaders"].get("content-length") != "0":  # S3 sends no body.
            raise not_from_s3(self.uri(key))

    def _pages[Page: Mapping[str, object]](self, prefix: str, pages: Iterable[Page]) -> Iterator[Page]:
        """Check each page of a listing, and renew the deadline after it."""
        for page in pages:
            self._require(prefix, page, "IsTruncated")
            yield page
            deadlines.note_progress()

    def objects(self, prefix: str) -> dict[str, "ObjectTypeDef"]:
        """List the objects under a prefix. Each is returned under the part of its key that follows the prefix."""

        def send(client: "S3Client") -> dict[str, "ObjectTypeDef"]:
            pages = client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
            items = (item for page in self._pages(prefix, pages) for item in page.get("Contents", ()))
            return {item["Key"][len(prefix) :]: item for item in items}

        return self._request(prefix, send)

    def has_any(self, prefix: str) -> bool:
        """Tell with one request whether any object is under a prefix."""
        page = self._request(prefix, lambda client: client.list_objects_v2(Bucket=self.name, Prefix=prefix, MaxKeys=1))
        self._require(prefix, page, "IsTruncated")
        return "Contents" in page

    def versions(self, prefix: str) -> list[StoredCopy]:
        """List every version of every object under a prefix, each with its whole key."""

        def send(client: "S3Client") -> list[StoredCopy]:
            try:
                pages = client.get_paginator("list_object_versions").paginate(Bucket=self.name, Prefix=prefix)
                items = (item for page in self._pages(prefix, pages) for item in page.get("Versions", ()))
                return [StoredCopy(item["Key"], item.get("VersionId"), item.get("IsLatest", True)) for item in items]
            except exceptions.ClientError as error:
                if status_of(error) != 501:  # A store that keeps no versions need not implement their listing.
                    raise
            return [StoredCopy(prefix + rest) for rest in self.objects(prefix)]

        return self._request(prefix, send)


def _read_body(body: "StreamingBody") -> bytes:
    pieces = []
    for piece in body.iter_chunks(PIECE):
        pieces.append(piece)
        if len(piece) == PIECE:
            deadlines.note_progress()
    return b"".join(pieces)
