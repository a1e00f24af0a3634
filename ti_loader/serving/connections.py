"""Adds to uvicorn's HTTP connection the deadlines that it lacks: for sending a request, and for reading a reply."""

import asyncio
import math
import re
import time

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ti_loader.serving.protocol import MAX_BODY

UPLOAD_SECONDS = 10  # How long a caller may take to send a request.
STALL_SECONDS = 10  # How long a caller may go without reading any of its reply.
SHORT_STALL_SECONDS = 2  # The same, while others wait for the memory that the reply takes.
DOWNLOAD_SECONDS = 60  # How long a caller may take to read a whole reply.
MAX_HEAD = 4 * MAX_BODY  # The bytes that may arrive before the headers end. One read may bring the body along.
# Java's client and `curl --http2` send this header, and the parser would drop the body that follows it.
_OFFER_OF_HTTP_2 = re.compile(rb"(?i)\r\nupgrade: *h2c(?=\r\n)")


class HttpConnection(HttpToolsProtocol):
    """One caller's connection, which is closed if the caller is too slow.

    The worker calls `watch` on each connection several times a second, which is cheaper than a timer for each request.
    """

    _upload_ends = math.inf
    _is_in_body, _head_bytes = False, 0
    _sending_since = _progress_at = _unsent = 0.0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = {"is_gone": transport.is_closing}  # Each request finds this in its scope.
        self._upload_ends = time.monotonic() + UPLOAD_SECONDS

    def data_received(self, data: bytes | memoryview) -> None:
        # Any byte cancels uvicorn's timer for an idle connection, even one that begins no request.
        self._upload_ends = min(self._upload_ends, time.monotonic() + UPLOAD_SECONDS)
        if not self._is_in_body:
            self._head_bytes += len(data)
            data = _OFFER_OF_HTTP_2.sub(b"", data)
        super().data_received(data)
        if self._head_bytes > MAX_HEAD:
            self.transport.abort()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._upload_ends = min(self._upload_ends, time.monotonic() + UPLOAD_SECONDS)

    def on_headers_complete(self) -> None:
        self._is_in_body, self._head_bytes = True, 0
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._is_in_body = False
        if not self.cycle.response_complete:  # After an early refusal, no later reply starts the idle timer.
            self._upload_ends = math.inf
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._unsent = 0
        super().on_response_complete()

    def watch(self, now: float, *, is_memory_short: bool) -> None:
        """Hang up on a caller that is past a deadline."""
        unsent = self.transport.get_write_buffer_size()
        if not self._unsent or not unsent:
            self._sending_since = self._progress_at = now
        elif unsent != self._unsent:
            self._progress_at = now
        self._unsent = unsent
        stall = SHORT_STALL_SECONDS if is_memory_short else STALL_SECONDS
        if now > min(self._upload_ends, self._progress_at + stall, self._sending_since + DOWNLOAD_SECONDS):
            self.transport.abort()
