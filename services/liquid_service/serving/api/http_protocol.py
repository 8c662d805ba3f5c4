"""uvicorn's httptools protocol, extended with limits on idle connections and on request headers."""

import asyncio
import os
from typing import ClassVar

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

HEADER_TIMEOUT_SECONDS = 10
_MAX_HEADER_BYTES = 512 * 1024
_MAX_FILE_DESCRIPTOR_SHARE = 0.5
"""The fraction of the file descriptor limit that connections may use. The rest is for snapshots, the log and bursts."""


class BoundedHttpProtocol(HttpToolsProtocol):
    """Close a connection whose headers are too slow or too large, and evict idle connections if there are too many."""

    _header_byte_count: int | None = None
    """The bytes received since the request began, or None if the parser is not reading headers."""
    _is_upgrade_request = False
    _idle_connections: ClassVar[dict[BoundedHttpProtocol, None]] = {}
    """An ordered set of the connections that have no request in progress, the longest idle first."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._header_timer: asyncio.TimerHandle | None = self.loop.call_later(HEADER_TIMEOUT_SECONDS, transport.close)
        self._idle_connections[self] = None
        if os.name == "posix" and len(self.connections) > _MAX_FILE_DESCRIPTOR_SHARE * os.sysconf("SC_OPEN_MAX"):
            oldest = next(connection for connection in list(self._idle_connections) if connection.loop is self.loop)
            del self._idle_connections[oldest]
            oldest.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._clear_idle_state()
        super().connection_lost(exc)

    def _clear_idle_state(self) -> None:
        self._idle_connections.pop(self, None)
        if self._header_timer:
            self._header_timer.cancel()
        self._header_timer = None

    def on_message_begin(self) -> None:
        self._header_byte_count = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._header_byte_count = None
        self._is_upgrade_request = self.parser.should_upgrade()
        self._clear_idle_state()
        if not self._is_upgrade_request:
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self._is_upgrade_request:
            super().on_message_complete()

    def on_response_complete(self) -> None:
        if not self.pipeline and not self.transport.is_closing():
            self._idle_connections[self] = None
        super().on_response_complete()

    def data_received(self, data: bytes | memoryview) -> None:
        self._unset_keepalive_if_required()
        try:
            self._feed_parser(data)
        except httptools.HttpParserError:
            self.send_400_response("Invalid HTTP request received.")
        if self._header_timer is None and self in self._idle_connections:
            # The data was an incomplete header block, or the remainder of a rejected body.
            self._header_timer = self.loop.call_later(HEADER_TIMEOUT_SECONDS, self.transport.close)
        if self._header_byte_count is not None:
            self._header_byte_count += len(data)
            if self._header_byte_count > _MAX_HEADER_BYTES and not self.transport.is_closing():
                self.send_400_response("The request's headers are too large.")

    def _feed_parser(self, data: bytes | memoryview) -> None:
        """Parse `data`, and parse a request with an Upgrade header a second time without that header.

        httptools drops the body of such a request, and Java's HTTP client sends the header by default.
        """
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                method = self.parser.get_method()
                if method == b"CONNECT":
                    raise httptools.HttpParserError from None
                request_line = b"%b %b HTTP/1.1" % (method, self.url)
                header_lines = [b"%b: %b" % (name, value) for name, value in self.headers if name != b"upgrade"]
                body_offset = upgrade.args[0]
                data = b"\r\n".join([request_line, *header_lines, b"", data[body_offset:]])
                self.parser = httptools.HttpRequestParser(self)
