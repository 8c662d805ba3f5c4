"""The objects that the route handlers of one application share."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from litestar.connection import ASGIConnection

from liquid_service.errors import RejectedError, UnavailableError
from liquid_service.messages import MessageReader
from liquid_service.node import Node
from liquid_service.serving.api.auth import Authorizer
from liquid_service.serving.keyed_prediction import create_prediction_service

_MAX_INLINE_BODY_BYTES = 64 * 1024
_KEY_THREAD_COUNT = 4
_ENCODER_THREAD_COUNT = 32
"""The number of requests that can wait for an encoder concurrently, and therefore share one of its batches."""


class ApiContext:
    """The node, and the services and thread pools that the API builds on it."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.authorizer = Authorizer(node.settings)
        self.reader = MessageReader(node.settings)
        self.prediction_service = create_prediction_service(node)
        # A single thread, so that only one large body is decoded at a time.
        self._large_request_executor = ThreadPoolExecutor(1, "requests")
        self._encoder_executor = ThreadPoolExecutor(_ENCODER_THREAD_COUNT, "encoding")
        self._key_executor = ThreadPoolExecutor(_KEY_THREAD_COUNT, "keyed-requests")
        self._pending_append_count = 0

    async def process_body[T](self, function: Callable[[ApiContext, bytes], T], body: bytes) -> T:
        """Return `function(self, body)`, computed on a worker thread if it could block the event loop.

        A small request runs on the event loop, which avoids the cost of a thread switch.
        """
        view = self.node.view
        if view and view.model.encoding:
            executor = self._encoder_executor
        elif len(body) > _MAX_INLINE_BODY_BYTES or b'"reasons"' in body:
            executor = self._large_request_executor
        elif view and view.keys:  # a key's model may have to be read from disk
            executor = self._key_executor
        else:
            return function(self, body)
        return await asyncio.wrap_future(executor.submit(function, self, body))

    async def append_to_log(self, message: bytes, idempotency_key: bytes | None = None) -> tuple[int, int]:
        """Append `message` to the log, and return its partition and offset once it is durable."""
        node = self.node
        settings = node.settings
        if settings.start_at:  # a message that precedes the choice of the start offsets could be skipped
            node.require_view()
        if not settings.kafka:  # a broker can hold a backlog, whereas the embedded log would fill the disk
            if node.fatal_error:
                raise UnavailableError("the trainer has failed; see the service's log")
            if sum(node.get_lag().values()) + self._pending_append_count >= settings.max_backlog:
                raise RejectedError(f"the trainer is max_backlog ({settings.max_backlog}) messages behind", "backlog")
        if self._pending_append_count > settings.max_in_flight // 2:  # reserve the other half for predictions
            raise RejectedError("too many writes are waiting for the log; retry shortly", "overloaded")
        self._pending_append_count += 1
        try:
            return await asyncio.wrap_future(node.log.append_message(message, idempotency_key))
        finally:
            self._pending_append_count -= 1


def get_context(connection: ASGIConnection) -> ApiContext:
    """Return the application's context. This is cheaper than injecting it as a dependency."""
    return connection.app.state["context"]
