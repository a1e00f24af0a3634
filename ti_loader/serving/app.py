"""Answers the server's routes, as an ASGI application.

There are only three, and a web framework would take as long as the work itself.
"""

import json
import logging
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple, TypedDict

from ti_loader.errors import TILoaderError
from ti_loader.onnx.folder import ExportFolder
from ti_loader.onnx.running.conditioner import Conditioner
from ti_loader.serving import metrics, protocol
from ti_loader.serving.encode_handler import Caller, EncodeHandler
from ti_loader.serving.keys import ApiKeys
from ti_loader.serving.protocol import HttpRefusal
from ti_loader.serving.settings import ServerSettings

_BATCH = b"x-batch-size"
_METHODS = {protocol.PATH: ("POST",), "/health": ("GET", "HEAD"), "/metrics": ("GET", "HEAD")}
_HEADERS_BY_STATUS = {401: [(b"www-authenticate", b"Bearer")], 503: [(b"retry-after", b"1")]}
_log = logging.getLogger(__name__)


class Scope(TypedDict):
    """The fields of an ASGI scope that the routes read. `HttpConnection` puts `is_gone` into the state."""

    method: str
    path: str
    headers: list[tuple[bytes, bytes]]
    state: dict[str, Callable[[], bool]]


class Message(TypedDict):
    """An ASGI message from the caller. Only the type `http.request` has the other two fields."""

    type: str
    body: bytes
    more_body: bool


Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Mapping[str, object]], Awaitable[None]]


class Reply(NamedTuple):
    """An HTTP response."""

    status: int
    content_type: bytes
    body: bytes
    headers: Sequence[tuple[bytes, bytes]] = ()


class App:
    """The ASGI application of one worker. It checks the API key, picks the route, and turns errors into replies.

    Attributes:
        handler: Answers `/encode`.
        is_stopping: Whether the worker takes no new connections any more. Each reply then closes its connection.
    """

    def __init__(self, settings: ServerSettings, keys: ApiKeys, export: ExportFolder, conditioner: Conditioner) -> None:
        self._keys, self.metrics, self.is_stopping = keys, metrics.Metrics(settings.registry), False
        self.handler = EncodeHandler(settings, export, conditioner, self.metrics)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, headers, start = scope["path"], dict(scope["headers"]), time.perf_counter()
        try:
            namespace = None if path == "/health" else self._keys.namespace_for(headers)
            if path not in _METHODS:
                raise HttpRefusal(404, f"There is no such route. The routes are {', '.join(_METHODS)}.")
            if scope["method"] not in _METHODS[path]:
                raise HttpRefusal(405, f"{path} takes {_METHODS[path][0]}.")
            if path != protocol.PATH:
                await self._send(send, self._health() if path == "/health" else self._report())
            elif (body := await _body_of(headers, receive)) is not None:
                async with self.handler.reply(body, Caller(namespace, scope["state"]["is_gone"])) as (data, batch):
                    self._count(200, start)
                    await self._send(send, Reply(200, b"application/octet-stream", data, [(_BATCH, b"%d" % batch)]))
        except Exception as error:  # noqa: BLE001
            reply = _refusal(error)
            if path == protocol.PATH or reply.status == 401:
                self._count(reply.status, start)
            await self._send(send, reply)

    def _health(self) -> Reply:
        if self.handler.batcher.failure or self.is_stopping:
            raise HttpRefusal(503, "The server is stopping.")
        return Reply(200, b"text/plain; charset=utf-8", b"ok")

    def _report(self) -> Reply:
        return Reply(200, metrics.CONTENT_TYPE.encode(), self.metrics.text())

    def _count(self, status: int, start: float) -> None:
        self.metrics.answered(status).inc()
        self.metrics.request_seconds.observe(time.perf_counter() - start)

    async def _send(self, send: Send, reply: Reply) -> None:
        """Returns once nearly all of the reply has left this process, or the connection is gone."""
        headers = [(b"content-type", reply.content_type), (b"content-length", b"%d" % len(reply.body)), *reply.headers]
        if self.is_stopping:
            headers.append((b"connection", b"close"))
        await send({"type": "http.response.start", "status": reply.status, "headers": headers})
        await send({"type": "http.response.body", "body": reply.body, "more_body": True})
        await send({"type": "http.response.body"})  # Uvicorn waits for what is buffered before each write.


async def _body_of(headers: Mapping[bytes, bytes], receive: Receive) -> bytes | None:
    """Read a request's body, or return None if the caller has hung up. A body past the limit raises a 413."""
    body = bytearray()
    promised = int(headers.get(b"content-length", 0))
    while max(promised, len(body)) <= protocol.MAX_BODY:
        message = await receive()
        if message["type"] != "http.request":
            return None
        body += message["body"]
        if len(body) <= protocol.MAX_BODY and not message["more_body"]:
            return bytes(body)
    raise HttpRefusal(413, f"A request has at most {protocol.MAX_BODY:,} bytes. Send fewer prompts.")


def _refusal(error: Exception) -> Reply:
    """Turn an exception into a JSON reply. An unexpected one is logged, and its text is kept from the caller."""
    if isinstance(error, TILoaderError):
        error = HttpRefusal(protocol.status_of(error), str(error))
    elif not isinstance(error, HttpRefusal):
        _log.error("A request could not be answered.", exc_info=error)
        error = HttpRefusal(500, "This request could not be answered. The server's log has the cause.")
    body = json.dumps({"detail": error.message}).encode()
    return Reply(error.status, b"application/json", body, _HEADERS_BY_STATUS.get(error.status, ()))
