"""Admission control: limits on the number, size and upload time of the POST requests in flight."""

import asyncio
from contextlib import suppress
from typing import Any

from litestar.middleware import ASGIMiddleware
from litestar.types import ASGIApp, Message, Receive, ReceiveMessage, Scope, Send

from liquid_service.errors import RejectedError
from liquid_service.messages.limits import MessageLimits
from liquid_service.settings import Settings

_BODY_TIMEOUT_SECONDS = 30
_DRAIN_TIMEOUT_SECONDS = 5


class AdmissionMiddleware(ASGIMiddleware):
    """Enforce `max_in_flight`, `max_in_flight_bytes` and `max_body_bytes` while a request body arrives.

    Litestar runs middleware before guards. A request is therefore admitted only when its handler starts to read the
    body, so that an unauthorized request takes no capacity and gets 401 or 403 regardless of the limits.
    """

    def __init__(self, settings: Settings, limits: MessageLimits) -> None:
        self._capacity = _Capacity(settings.max_in_flight, settings.max_in_flight_bytes)
        self._limits = limits

    async def handle(self, scope: Scope, receive: Receive, send: Send, next_app: ASGIApp) -> None:
        if scope.get("method") != "POST":
            await next_app(scope, receive, send)
            return
        request = _InFlightRequest(scope, receive, send, self._capacity, self._limits)
        try:
            await next_app(scope, request.receive_message, request.send_message)
        finally:
            request.release_capacity()
        if request.has_unread_body:
            await request.drain_body()


class _Capacity:
    """The number and total body size of the admitted requests. Only the event loop's thread uses it."""

    def __init__(self, max_request_count: int, max_byte_count: int) -> None:
        self.max_request_count = max_request_count
        self.max_byte_count = max_byte_count
        self.request_count = 0
        self.byte_count = 0


class _InFlightRequest:
    """The ASGI `receive` and `send` channels of one request, wrapped to account for its body."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, capacity: _Capacity, limits: MessageLimits) -> None:
        self.has_unread_body = True
        self._scope = scope
        self._receive = receive
        self._send = send
        self._capacity = capacity
        self._limits = limits
        self._is_admitted = False
        self._body_deadline = 0.0
        self._received_byte_count = 0
        self._reserved_byte_count = 0

    async def receive_message(self) -> ReceiveMessage:
        """Receive the next chunk of the body, or raise `RejectedError`. The first call admits the request."""
        if not self._is_admitted:
            self._admit_request()
        try:
            async with asyncio.timeout_at(self._body_deadline):
                message = await self._receive_chunk()
        except TimeoutError:
            raise RejectedError(f"the body did not arrive within {_BODY_TIMEOUT_SECONDS} s", "timeout") from None
        if message["type"] != "http.request":
            raise RejectedError("the client disconnected before the end of the body", "malformed")
        self._received_byte_count += len(message["body"])
        self._reserve_bytes(self._received_byte_count)
        return message

    async def send_message(self, message: Message) -> None:
        """Send a part of the response, and leave the response open if the body has to be drained."""
        if message["type"] == "http.response.start":
            self.release_capacity()
        elif message["type"] == "http.response.body" and self.has_unread_body:
            message["more_body"] = True
        await self._send(message)

    def release_capacity(self) -> None:
        if self._is_admitted:
            self._is_admitted = False
            self._capacity.request_count -= 1
            self._capacity.byte_count -= self._reserved_byte_count

    async def drain_body(self) -> None:
        """Discard the rest of the body, then end the response.

        Many clients send the whole body before they read, and would otherwise get a closed socket and no response.
        """
        with suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_TIMEOUT_SECONDS):
                while self.has_unread_body:
                    await self._receive_chunk()
        await self._send({"type": "http.response.body", "body": b"", "more_body": False})

    async def _receive_chunk(self) -> Any:
        message = await self._receive()
        self.has_unread_body = bool(message.get("more_body"))
        return message

    def _admit_request(self) -> None:
        headers = dict(self._scope["headers"])
        if headers.get(b"content-encoding", b"identity").lower() != b"identity":
            raise RejectedError("Content-Encoding is not supported: send the body uncompressed", "encoding")
        if self._capacity.request_count >= self._capacity.max_request_count:
            raise _create_overload_error()
        self._is_admitted = True
        self._capacity.request_count += 1
        self._body_deadline = asyncio.get_running_loop().time() + _BODY_TIMEOUT_SECONDS
        self._reserve_bytes(int(headers.get(b"content-length", 0)))

    def _reserve_bytes(self, byte_count: int) -> None:
        """Grow the reservation to `byte_count`: the Content-Length or, without one, the size received so far."""
        self._limits.check_size(byte_count, "the body")
        if byte_count <= self._reserved_byte_count:
            return
        other_byte_count = self._capacity.byte_count - self._reserved_byte_count
        if other_byte_count and other_byte_count + byte_count > self._capacity.max_byte_count:
            raise _create_overload_error()
        self._capacity.byte_count = other_byte_count + byte_count
        self._reserved_byte_count = byte_count


def _create_overload_error() -> RejectedError:
    return RejectedError("too many requests are in progress; retry shortly", "overloaded")
